// A chunk's scales and offsets, from their packed factors to one float for each group and output.
#pragma once

#include "../part.h"

using Across = Floats[TILE_VECTORS];  // one number for each output of a panel

INLINE Ints load_bytes(const void* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi32(load_bits<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  typedef int8_t Few __attribute__((vector_size(LANES)));
  return __builtin_convertvector(load_bits<Few>(from), Ints);
#endif
}

// E4M3's bits, moved into a float16, are a 256th of its value.
INLINE Floats load_e4m3_256ths(const void* from) {
#if defined(__AVX512F__)
  Shorts bits = Shorts(_mm256_cvtepi8_epi16(load_bits<__m128i>(from)));
#elif defined(__AVX2__)
  Shorts bits = Shorts(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)));
#else
  Shorts bits = __builtin_convertvector(load_bytes(from), Shorts);
#endif
  bits = bits << 7 & 0xBFFF;
  return load((const Float16*)&bits);
}

INLINE Floats load_e8m0(const void* from) {
  Ints exponent = load_bytes(from) & 0xFF;
  return Floats(exponent == 0 ? 1 << 22 : exponent << 23);
}

constexpr Int size_of(Factor::Number number) {
  return number == Factor::FLOAT32 ? 4 : number <= Factor::BFLOAT16 ? 2 : 1;
}

// Reads the factor into `to` if one of its spans starts at `input`.
INLINE void follow(const Factor& factor, const char* chunk, Int input, Across& to) {
  if (factor.at < 0 || input & ((1 << factor.shift) - 1)) return;
  auto each = [&](auto* type, auto read) __attribute__((always_inline)) {
    auto from = decltype(type)(chunk + factor.at) + (input >> factor.shift) * TILE_WIDTH;
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) to[v] = read(from + v * LANES);
  };
  auto as_is = [](auto* from) { return load(from); };
  const int8_t* byte = nullptr;
  if (factor.number == Factor::FLOAT16) return each((const Float16*)byte, as_is);
  if (factor.number == Factor::INT8)
    return each(byte, [](auto* from) { return __builtin_convertvector(load_bytes(from), Floats); });
  if (factor.number == Factor::FLOAT32) return each((const float*)byte, as_is);
  if (factor.number == Factor::BFLOAT16) return each((const BFloat16*)byte, as_is);
  if (factor.number == Factor::E8M0) return each(byte, load_e8m0);
  each(byte, [](auto* from) { return load_e4m3_256ths(from) * 256.f; });
}

// weight = scale x stored value + base
struct Expanded {
  Across scales[CHUNK_INPUTS / 16], bases[CHUNK_INPUTS / 16];

  static bool has_bases(const Part& part) { return part.offsets[0].at >= 0 || part.centre; }

  __attribute__((noinline)) void read(const Part& part, const char* chunk, Int group, Int groups) {
    multiply(part.scales, chunk, group, groups,
             [&](Int g, int v, Floats scale) { scales[g][v] = scale; });
    if (!has_bases(part)) return;
    Floats centre = splat(part.centre);
    multiply(part.offsets, chunk, group, groups, [&](Int g, int v, Floats offset) {
      bases[g][v] = fma(centre, scales[g][v], -offset);
    });
  }

  template <class Use>
  static INLINE void multiply(const Factor (&factors)[2], const char* chunk, Int group, Int groups,
                              Use use) {
    Factor first = factors[0], second = factors[1];
    Across fine = {}, coarse;
    UNROLL for (Floats& one : coarse) one = splat(1);
    for (Int g = 0; g < groups; g++) {
      follow(first, chunk, g * group, fine);
      follow(second, chunk, g * group, coarse);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) use(g, v, fine[v] * coarse[v]);
    }
  }
};
