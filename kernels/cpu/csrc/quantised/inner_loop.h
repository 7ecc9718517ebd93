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
template <int GROUP_, bool WIDE_, bool HAS_ZERO_>
struct WholeBytes {
  static constexpr int GROUP = GROUP_;
  static constexpr bool WIDE = WIDE_, HAS_ZERO = HAS_ZERO_;
  static constexpr Int GROUP_BYTES = GROUP * TILE_WIDTH, FETCH_BYTES = 2 * TILE_WIDTH;

  static INLINE Words read(const char* group, int step, int v, Words) {
    return ((const Words*)group)[step * TILE_VECTORS + v];
  }
};

// A group's integer sum is exact, and the groups join each float sum in their order.
template <bool WIDE, bool HAS_OFFSETS>
INLINE void join(Across& sums, const WordsAcross& dots, Floats scale, Floats minus_total,
                 const Expanded& factors, Int g) {
  UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
    Floats dot = __builtin_convertvector(total_of<WIDE>(dots[v]), Floats);
    Floats sum = HAS_OFFSETS ? fma(minus_total, factors.offsets[g][v], sums[v]) : sums[v];
    sums[v] = fma(dot, factors.scales[g][v] * scale, sum);
  }
}

template <class Layout, int ROWS>
__attribute__((noinline)) void multiply_groups(const ChunkMatmul& p) {
  using Group = RoundedGroup<Layout::GROUP>;
  const char *codes = p.codes, *ahead = p.ahead;
  const Words table = load_bits<Words>(p.table);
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
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) w[v] = Layout::read(codes, step, v, table);
      UNROLL for (int r = 0; r < ROWS; r++)
        add_dots<Layout::WIDE>(dots[r], w, splat_word(x(r)->steps[step]));
    }
    Across* sums = p.sums;
    const Expanded& factors = *p.factors;
    auto join_rows = [&](auto has_offsets) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < ROWS; r++)
        join<Layout::WIDE, has_offsets>(sums[r], dots[r], splat(x(r)->scale),
                                        splat(x(r)->minus_total), factors, g);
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
    const auto& x = ((const RoundedGroup<Layout::GROUP>*)p.x.data)[g];
    Words fours[STEPS], start = Layout::HAS_ZERO ? splat_word(x.start) : Words{};
    UNROLL for (int step = 0; step < STEPS; step++) fours[step] = splat_word(x.steps[step]);
    const char* codes = p.codes + g * Layout::GROUP_BYTES;
    for (Int s = 0; s < streams; s++, codes += apart) {
      WordsAcross dots;
      UNROLL for (Words& dot : dots) dot = start;
      UNROLL for (int step = 0; step < STEPS; step++) {
        asm volatile("" ::: "memory");
        WordsAcross w;
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) w[v] = Layout::read(codes, step, v, table);
        add_dots<Layout::WIDE>(dots, w, fours[step]);
      }
      Floats scale = splat(x.scale), minus_total = splat(x.minus_total);
      has_offsets ? join<Layout::WIDE, true>(sums[s], dots, scale, minus_total, factors[s], g)
                  : join<Layout::WIDE, false>(sums[s], dots, scale, minus_total, factors[s], g);
    }
  }
}
