// The inner loop of matmuls with integer codes.
#pragma once

#include "factors.h"
#include "rounding.h"

// These kernels prefetch in bursts. Zen 3's L1 cache allows too few reads in flight for that, so
// there the prefetches go to L2.
template <Int BYTES>
INLINE void prefetch_burst(const char* from) {
  UNROLL for (Int at = 0; at < BYTES; at += CACHE_LINE)
    __builtin_prefetch(from + at, 0, LIKE_ZEN3 ? 2 : 3);
}

INLINE Rows as_rows(Across* sums) { return {(float*)sums, TILE_WIDTH}; }

// Calls `body` with `rows` as a compile-time constant.
template <int ROWS = TILE_ROWS, int FEWEST = 1, class Body>
INLINE void with_constant(Int rows, Body body) {
  if constexpr (ROWS > FEWEST)
    if (rows < ROWS) return with_constant<ROWS - 1, FEWEST>(rows, body);
  body(std::integral_constant<int, ROWS>{});
}

// sums += x @ chunk, for one tile of rows
struct ChunkMatmul {
  Rows x;  // at the chunk's first group
  const char* codes;
  const Expanded* factors;
  bool has_offsets;
  Int groups;
  const uint8_t* table;
  Across* sums;
  const char* ahead;  // memory to fetch meanwhile, `step` bytes for each four inputs
  Int step;
};

// Narrow codes, widened to a byte each for several passes, which share the fetching.
template <class Layout>
struct WholeBytes {
  using Prepared = typename Layout::Prepared;
  static constexpr int GROUP = Layout::GROUP;
  static constexpr bool WIDE = Layout::WIDE, HAS_ZERO = Layout::HAS_ZERO;
  static constexpr Int GROUP_BYTES = GROUP * TILE_WIDTH, FETCH_BYTES = 2 * TILE_WIDTH;

  static INLINE Words read(const char* group, int step, int v, Words, const Expanded&, Int) {
    return ((const Words*)group)[step * TILE_VECTORS + v];
  }

  static const char* widen(const ChunkMatmul& p, WordsAcross* to) {
    constexpr int STEPS = GROUP / 4;
    const Words table = load_bits<Words>(p.table);
    const Expanded& factors = *p.factors;
    const char* codes = p.codes;
    for (Int g = 0, groups = p.groups; g < groups; g++, codes += Layout::GROUP_BYTES)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Words steps[STEPS];
        UNROLL for (int step = 0; step < STEPS; step++)
          steps[step] = Layout::read(codes, step, v, table, factors, g);
        UNROLL for (int step = 0; step < STEPS; step++) to[g * STEPS + step][v] = steps[step];
      }
    return (const char*)to;
  }
};

// A group's integer sum is exact, and the groups join each float sum in their order.
template <bool WIDE, bool HAS_OFFSETS, int GROUP, int OFFSETS>
INLINE void join(Across& sums, const WordsAcross& dots, const RoundedGroup<GROUP, OFFSETS>& x,
                 const Expanded& factors, Int g) {
  Floats scale = splat(x.scale), minus_totals[OFFSETS];
  UNROLL for (int at = 0; at < OFFSETS; at++) minus_totals[at] = splat(x.minus_totals[at]);
  UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
    Floats dot = __builtin_convertvector(total_of<WIDE>(dots[v]), Floats);
    Floats sum = sums[v];
    UNROLL for (int at = 0; at < HAS_OFFSETS * OFFSETS; at++)
      sum = fma(minus_totals[at], factors.offsets[g * OFFSETS + at][v], sum);
    sums[v] = fma(dot, factors.scales[g][v] * scale, sum);
  }
}

template <class Layout, int ROWS>
__attribute__((noinline)) void multiply_groups(const ChunkMatmul& p) {
  using Group = typename Layout::Prepared;
  const char *codes = p.codes, *ahead = p.ahead;
  const Words table = load_bits<Words>(p.table);
  const Expanded& factors = *p.factors;
  const Int stride = p.step;
  Rows rows = p.x;
  auto x = [&](int r) { return (const Group*)rows[r]; };
  for (Int g = 0; g < p.groups; g++, codes += Layout::GROUP_BYTES, rows.data += sizeof(Group) / 4) {
    WordsAcross dots[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      Words start = Layout::HAS_ZERO ? settled(splat_word(x(r)->start)) : Words{};
      UNROLL for (Words& dot : dots[r]) dot = start;
    }
    UNROLL for (int step = 0; step < Layout::GROUP / 4; step++, ahead += stride) {
      asm volatile("" : "+r"(ahead)::"memory");  // to load again is cheaper than to spill
      prefetch_burst<Layout::FETCH_BYTES>(ahead);
      WordsAcross w;
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        w[v] = Layout::read(codes, step, v, table, factors, g);
      UNROLL for (int r = 0; r < ROWS; r++)
        add_dots<Layout::WIDE>(dots[r], w, splat_word(x(r)->steps[step]));
    }
    Across* sums = p.sums;
    auto join_rows = [&](auto has_offsets) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < ROWS; r++)
        join<Layout::WIDE, has_offsets>(sums[r], dots[r], *x(r), factors, g);
    };
    p.has_offsets ? join_rows(std::true_type{}) : join_rows(std::false_type{});
  }
}

// Multiplies one row by the same chunk of each stream. Each stream has its own factors and sums.
template <class Layout>
__attribute__((noinline)) void multiply_groups(const ChunkMatmul& p, Int streams, Int apart) {
  constexpr int STEPS = Layout::GROUP / 4;
  const Words table = load_bits<Words>(p.table);
  const Expanded* factors = p.factors;
  const bool has_offsets = p.has_offsets;
  Across* sums = p.sums;
  for (Int g = 0; g < p.groups; g++) {
    const auto& x = ((const typename Layout::Prepared*)p.x.data)[g];
    Words fours[STEPS], start = Layout::HAS_ZERO ? splat_word(x.start) : Words{};
    UNROLL for (int step = 0; step < STEPS; step++) fours[step] = splat_word(x.steps[step]);
    const char* codes = p.codes + g * Layout::GROUP_BYTES;
    for (Int s = 0; s < streams; s++, codes += apart) {
      WordsAcross dots;
      UNROLL for (Words& dot : dots) dot = start;
      UNROLL for (int step = 0; step < STEPS; step++) {
        asm volatile("" ::: "memory");
        WordsAcross w;
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
          w[v] = Layout::read(codes, step, v, table, factors[s], g);
        add_dots<Layout::WIDE>(dots, w, fours[step]);
      }
      has_offsets ? join<Layout::WIDE, true>(sums[s], dots, x, factors[s], g)
                  : join<Layout::WIDE, false>(sums[s], dots, x, factors[s], g);
    }
  }
}
