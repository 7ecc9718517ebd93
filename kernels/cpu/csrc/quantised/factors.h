// Expands a chunk's packed scales and offsets to one float for each group and output.
#pragma once

#include "../matmul/part.h"
#include "dot.h"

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

// Calls use(read), where read(input, v) loads a vector of the factor at an input of the chunk.
template <class Use>
INLINE void with_reader(const Factor& factor, const char* chunk, Use use) {
  auto as = [&](auto* type, auto widen) __attribute__((always_inline)) {
    auto from = decltype(type)(chunk + factor.at);
    use([=, shift = factor.shift](Int input, int v) __attribute__((always_inline)) {
      return widen(from + (input >> shift) * TILE_WIDTH + v * LANES);
    });
  };
  auto as_is = [](auto* from) { return load(from); };
  const int8_t* byte = nullptr;
  if (factor.number == Factor::FLOAT16) return as((const Float16*)byte, as_is);
  if (factor.number == Factor::INT8)
    return as(byte, [](auto* from) { return __builtin_convertvector(load_bytes(from), Floats); });
  if (factor.number == Factor::ODD)
    return use([=, shift = factor.shift](Int input, int v) __attribute__((always_inline)) {
      Ints both = load_bytes(chunk + factor.at + (input >> shift) * TILE_WIDTH + v * LANES);
      int down = 4 * (input >> (shift - 1) & 1);
      return __builtin_convertvector((both >> down & 15) * 2 + 1, Floats);
    });
  if (factor.number >= Factor::LOW_NIBBLE)
    return as(byte, [down = factor.number == Factor::HIGH_NIBBLE ? 4 : 0](auto* from) {
      return __builtin_convertvector(load_bytes(from) >> down & 15, Floats);
    });
  if (factor.number == Factor::FLOAT32) return as((const float*)byte, as_is);
  if (factor.number == Factor::BFLOAT16) return as((const BFloat16*)byte, as_is);
  if (factor.number == Factor::E8M0) return as(byte, [](auto* from) { return load_e8m0(from); });
  as(byte, [](auto* from) { return load_e4m3_256ths(from) * 256.f; });
}

// weight = scale x stored value - offset
struct Expanded {
  Across scales[CHUNK_INPUTS / 16], offsets[CHUNK_INPUTS / 16];
  // For a layout that multiplies its codes by the first scale: that scale, in both halves of a word.
  WordsAcross multipliers[CHUNK_INPUTS / 16];
  WordsAcross addends[CHUNK_INPUTS / 16];  // what the readers of blocks.h add to those products

  static bool has_offsets(const Part& part) { return part.offsets[0].at >= 0 || part.centre; }

  // A chunk has room for the factors of all its groups, even where the row ends before they do.
  template <Int GROUP>
  __attribute__((noinline)) void read(const Part& part, const char* chunk) {
    multiply<GROUP>(part.scales, chunk, scales);
    bool given = part.offsets[0].at >= 0;
    if (given) multiply<GROUP>(part.offsets, chunk, offsets);
    if (!part.centre) return;
    Floats centre = splat(-part.centre);
    for (Int g = 0; g < CHUNK_INPUTS / GROUP; g++)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        offsets[g][v] = fma(centre, scales[g][v], given ? offsets[g][v] : Floats{});
  }

  // Likewise for groups of 32 whose first scale and offsets change every 16 inputs. `scales` gets
  // only the second scale.
  __attribute__((noinline)) void read_apart(const Part& part, const char* chunk) {
    const Factor none{Factor::FLOAT32, 0, -1};
    multiply<32>({part.scales[1], none}, chunk, scales);
    if (part.offsets[0].at >= 0) multiply<16>(part.offsets, chunk, offsets);
    const char* from = chunk + part.scales[0].at;
    uint32_t mask = part.scales[0].number == Factor::LOW_NIBBLE ? 15 : 0xFFFF;
    for (WordsAcross& across : multipliers)
      UNROLL for (Words& both : across) {
        Words one = Words(load_bytes(from)) & mask;
        both = one | one << 16;
        from += LANES;
      }
  }

  template <Int GROUP>
  static INLINE void multiply(const Factor (&factors)[2], const char* chunk, Across* to) {
    const auto &fine = factors[0], &coarse = factors[1];
    Int span = coarse.at < 0 ? CHUNK_INPUTS : 1 << coarse.shift;
    for (Int first = 0; first < CHUNK_INPUTS; first += span) {
      Across common;
      UNROLL for (Floats& one : common) one = splat(1);
      if (coarse.at >= 0)
        with_reader(coarse, chunk, [&](auto read) __attribute__((always_inline)) {
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) common[v] = read(first, v);
        });
      with_reader(fine, chunk, [&](auto read) __attribute__((always_inline)) {
        for (Int input = first; input < first + span; input += GROUP, to++)
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) (*to)[v] = read(input, v) * common[v];
      });
    }
  }
};
