// Integer dot products of four bytes in each lane, for each instruction set. All are exact.
//
// A weight is stored as its value plus a zero, since most instructions take one unsigned operand.
// A sum therefore starts at -zero x the sum of its inputs.
#pragma once

#include "../matmul/tile.h"

typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));
typedef int16_t Halves __attribute__((vector_size(4 * LANES)));
typedef uint16_t WrappingHalves __attribute__((vector_size(4 * LANES)));

using WordsAcross = Words[TILE_VECTORS];  // a lane for each output of a panel

INLINE Words splat_word(uint32_t x) { return x + Words{}; }

// Forces x to be computed here. GCC would put off a group's additions, and spill their operands.
INLINE Words settled(Words x) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

#if defined(__ARM_FEATURE_DOTPROD)
constexpr int WIDE_ZERO = 0;  // of weights that need all eight bits
#else
constexpr int WIDE_ZERO = 128;
#endif

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)) || \
    defined(__ARM_FEATURE_DOTPROD)

constexpr bool PAIRED_SUMS = false;

// In assembly, since GCC copies the sum to another register around each of these intrinsics.
template <bool WIDE, int VECTORS>
INLINE void add_dots(Words (&sums)[VECTORS], const Words (&w)[VECTORS], Words x) {
  UNROLL for (int v = 0; v < VECTORS; v++) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums[v]) : "v"(w[v]), "v"(x));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums[v]) : "x"(w[v]), "x"(x));
#else
    sums[v] = Words(vdotq_s32(int32x4_t(sums[v]), int8x16_t(w[v]), int8x16_t(x)));
#endif
  }
}

// Returns a sum's initial value, given those for the first two and the last two bytes of a lane.
template <bool WIDE>
INLINE uint32_t start_of(int32_t low, int32_t high) {
  return low + high;
}

template <bool WIDE>
INLINE Ints total_of(Words sum) {
  return Ints(sum);
}

#else  // Products come in pairs, in 16 bits.

constexpr bool PAIRED_SUMS = true;

// Each pair of bytes, multiplied and added, where w is unsigned. The result must fit 16 bits.
INLINE Words pair_products(Words w, Words x) {
#if defined(__AVX512BW__)
  return Words(_mm512_maddubs_epi16(__m512i(w), __m512i(x)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
#else
  Halves low = Halves(WrappingHalves(x) << 8) >> 8, high = Halves(x) >> 8;
  return Words((Halves(w) & 255) * low + Halves(WrappingHalves(w) >> 8) * high);
#endif
}

INLINE Words add_halves(Words x) {
#if defined(__AVX512BW__)
  return Words(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
#else
  return Words((Ints(x << 16) >> 16) + (Ints(x) >> 16));
#endif
}

// A narrow sum stays in 16 bits. It may wrap on the way, but ends within 256 x 127 of 0.
// Two products and then two additions keep Zen's multipliers busier than taking turns does.
template <bool WIDE>
INLINE void add_dots(WordsAcross& sums, const WordsAcross& w, Words x) {
  auto add = [](Words sum, Words pairs) __attribute__((always_inline)) {
    return WIDE ? sum + add_halves(pairs) : Words(WrappingHalves(sum) + WrappingHalves(pairs));
  };
  UNROLL for (int v = 0; v < TILE_VECTORS; v += 2) {
    Words first = settled(pair_products(w[v], x)), second = settled(pair_products(w[v + 1], x));
    sums[v] = settled(add(sums[v], first));
    sums[v + 1] = settled(add(sums[v + 1], second));
  }
}

template <bool WIDE>
INLINE uint32_t start_of(int32_t low, int32_t high) {
  return WIDE ? low + high : uint16_t(low) | uint32_t(high) << 16;
}

template <bool WIDE>
INLINE Ints total_of(Words sum) {
  return Ints(WIDE ? sum : add_halves(sum));
}

#endif

// table[byte] for each byte below 16, where the table repeats to fill the vector.
INLINE Words look_up(Words table, Words bytes) {
#if defined(__AVX512BW__)
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(bytes)));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(bytes)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(bytes)));
#else
  Bytes values = Bytes(bytes);
  for (int at = 0; at < 4 * LANES; at++) values[at] = Bytes(table)[values[at]];
  return Words(values);
#endif
}

INLINE void store_low_bytes(void* to, Ints x) {
#if defined(__AVX512F__)
  __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(x));
#elif defined(__AVX2__)
  __m256i fours = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0C080400));
  __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
#else
  int8_t bytes[LANES];
  UNROLL for (int lane = 0; lane < LANES; lane++) bytes[lane] = x[lane];
#endif
  memcpy(to, &bytes, LANES);
}
