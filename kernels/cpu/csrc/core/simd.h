// One vector type as wide as the machine's registers, and the number formats that load into it.
// Arithmetic uses the compiler's vector extensions; only what they cannot say is per target.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Int = int64_t;

#if defined(__AVX512F__)
constexpr Int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr Int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr Int LANES = 4, REGISTERS = 32;
#else
constexpr Int LANES = 4, REGISTERS = 16;
#endif

constexpr Int CACHE_LINE = 64;
constexpr float INF = __builtin_inff();

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }  // b if either is NaN
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

// a * b + c
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Whether any lane of a is at least that of b.
INLINE bool any_reaches(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(a >= b));
#elif defined(__x86_64__)
  return _mm_movemask_ps(Floats(a >= b));
#else
  Ints reached = a >= b;
  return reached[0] | reached[1] | reached[2] | reached[3];
#endif
}

// Combines the lanes as a tree of one fixed shape.
template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) {
    Floats other{};
    UNROLL for (int lane = 0; lane < LANES; lane++) other[lane] = x[lane ^ distance];
    x = combine(x, other);
  }
  return x[0];
}

INLINE float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
INLINE float max_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

template <class Vector>
INLINE Vector load_bits(const void* from) {
  Vector x;
  memcpy(&x, from, sizeof x);
  return x;
}

INLINE Words load_shorts(const void* from) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(load_bits<__m256i>(from)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(load_bits<__m128i>(from)));
#else
  return __builtin_convertvector(load_bits<Shorts>(from), Words);
#endif
}

INLINE Floats load(const float* from) { return load_bits<Floats>(from); }
INLINE Floats load(const BFloat16* from) { return Floats(load_shorts(from) << 16); }

INLINE Floats load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load_bits<__m256i>(from));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_bits<float16x4_t>(from));
#else  // finite values only
  Words half = load_shorts(from), magnitude = (half & 0x7FFF) << 13;
  Floats normal = Floats(magnitude + (112 << 23));
  Floats subnormal = Floats(magnitude + (113 << 23)) - 0x1p-14f;
  return Floats(Words(normal < 0x1p-14f ? subnormal : normal) | (half & 0x8000) << 16);
#endif
}

INLINE void store(float* to, Floats x) { memcpy(to, &x, sizeof x); }

// Rounds to the nearest even, in each lane's low half. The values must be finite.
INLINE Words bfloat16_bits(Floats x) {
  Words bits = Words(x);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE void store(BFloat16* to, Floats x) {
  auto halves = __builtin_convertvector(bfloat16_bits(x), Shorts);
  memcpy(to, &halves, sizeof halves);
}

// Saturates, since an infinite value would turn a masked position's weight of 0 into NaN.
INLINE void store(Float16* to, Floats x) {
  x = min(max(x, splat(-65504.f)), splat(65504.f));
#if defined(__AVX512F__)
  auto halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__) && defined(__F16C__)
  auto halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  auto halves = vcvt_f16_f32(x);
#else
  Words magnitude = Words(x) & 0x7FFFFFFF;
  Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  Words half = (Floats(magnitude) < 0x1p-14f ? subnormal : normal) | (Words(x) >> 16 & 0x8000);
  auto halves = __builtin_convertvector(half, Shorts);
#endif
  memcpy(to, &halves, sizeof halves);
}

// Loads the first `count` lanes, and sets the others to 0.
template <class T>
INLINE Floats load(const T* from, Int count) {
  if (count >= LANES) return load(from);
  T padded[LANES] = {};
  memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* to, Floats x, Int count) {
  if (count >= LANES) return store(to, x);
  T padded[LANES];
  store(padded, x);
  memcpy(to, padded, count * sizeof(T));
}

// Calls body(offset, lanes) for each vector of a row. Only the last may be partial.
template <class Body>
INLINE void for_vectors(Int width, Body body) {
  Int at = 0;
  for (; at + LANES <= width; at += LANES) body(at, LANES);
  if (at < width) body(at, width - at);
}

#define VECTOR_BODY (Int at, Int lanes) __attribute__((always_inline))

// For x up to 88, with a relative error of 2e-7. Exactly 1 at 0, and exactly 0 below -87.
INLINE Floats exp(Floats x) {
  Floats shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f));  // low bits: round(x / ln 2)
  Floats n = shifted - 0x1.8p23f;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Floats series = splat(0.0082903148f);
  UNROLL for (float c : {0.041897930f, 0.16667636f, 0.49999150f, 0.99999970f, 1.f})
    series = fma(series, r, splat(c));
  return x < -87.f ? Floats{} : series * Floats((Words(shifted) << 23) + Words(splat(1.f)));
}
