// The layouts of codes. Each packs a group, reads it back, prepares inputs and multiplies a chunk.
#pragma once

#include "dot.h"
#include "factors.h"

// These kernels ask for memory in bursts, and L2 can have more reads in flight than L1.
template <Int BYTES>
INLINE void prefetch_to_l2(const char* from) {
  UNROLL for (Int at = 0; at < BYTES; at += CACHE_LINE) __builtin_prefetch(from + at, 0, 2);
}

// sums += x @ chunk, for one tile of rows
struct ChunkProduct {
  Rows x;  // at the chunk's first group
  const char* codes;
  const Expanded& factors;
  Int groups;
  const uint8_t* table;
  const char* ahead;  // memory to fetch meanwhile, `step` bytes for each four inputs
  Int step;
  Across* sums;
};

// Inputs rounded to int8, with the scale that makes their largest 127.
template <int GROUP>
struct RoundedGroup {
  uint32_t steps[GROUP / 4];  // four inputs each
  uint32_t start;
  float scale;

  // Returns the sum of the inputs as rounded.
  INLINE float round(const float* x, int zero) {
    Ints sizes = Ints(splat(1e-30f));  // compared as integers, so that NaN wins
    auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
    UNROLL for (int at = 0; at < GROUP; at += LANES)
      sizes = larger(sizes, Ints(load(x + at)) & 0x7FFFFFFF);
    float peak = reduce(Floats(sizes), [&](Floats a, Floats b) {
      return Floats(larger(Ints(a), Ints(b)));
    });
    Floats inverse = splat(127 / peak), sums{};
    UNROLL for (int at = 0; at < GROUP; at += LANES) {
      Floats shifted = load(x + at) * inverse + 0x1.8p23f;  // its low bits are the nearest integer
      store_low_bytes((char*)steps + at, Ints(shifted));
      sums += shifted - 0x1.8p23f;
    }
    float sum = sum_of(sums);
    float high = PAIRED_SUMS ? sum_of((lane_numbers() & 2) != 0 ? sums : Floats{}) : 0;
    start = start_of(-zero * (sum - high), -zero * high);
    scale = peak * (1.f / 127);
    return sum * scale;
  }
};

// A group is [words][TILE_WIDTH], where a word has a byte for each input of a step. Below 8 bits a
// word has the low nibbles of two steps, and the last word has the higher bits of all steps.
template <int BITS_, int GROUP_, bool TABLE = false>
struct Integers {
  static constexpr int BITS = BITS_, GROUP = GROUP_, STEPS = GROUP / 4, HIGH = BITS % 4;
  static constexpr bool WIDE = TABLE || BITS == 8;
  static constexpr int ZERO = WIDE ? WIDE_ZERO : 1 << (BITS - 1);
  static constexpr Int WORDS = STEPS * BITS / 8, GROUP_BYTES = WORDS * TILE_WIDTH * 4;
  static constexpr uint32_t ONES = 0x01010101;
  using Prepared = RoundedGroup<GROUP>;

  static void pack(const uint8_t* codes, Int column, char* group) {
    uint32_t words[WORDS] = {};
    UNROLL for (int step = 0; step < STEPS; step++) {
      auto four = load_bits<uint32_t>(codes + 4 * step);
      if (BITS == 8) words[step % WORDS] = four;
      if (BITS < 8) words[step / 2] |= (four & 15 * ONES) << step % 2 * 4;
      if (HIGH) words[WORDS - 1] |= (four >> 4 & 15 * ONES) << step * HIGH;
    }
    UNROLL for (int at = 0; at < WORDS; at++)
      ((uint32_t*)group)[at * TILE_WIDTH + column] = words[at];
  }

  static INLINE Words read(const char* group, int step, int v, Words table) {
    auto words = (const Words*)group + v;
    if (BITS == 8) return words[step * TILE_VECTORS];
    Words four = words[step / 2 * TILE_VECTORS] >> step % 2 * 4 & 15 * ONES;
    if constexpr (HIGH) {
      Words high = words[(WORDS - 1) * TILE_VECTORS];
      int at = step * HIGH;
      four |= (at < 4 ? high << (4 - at) : high >> (at - 4)) & ((1 << BITS) - 16) * ONES;
    }
    return TABLE ? look_up(table, four) : four;
  }

  static void unpack(const char* group, Int column, const uint8_t* table, float* values) {
    for (int step = 0; step < STEPS; step++) {
      uint32_t four = read(group, step, column / LANES, load_bits<Words>(table))[column % LANES];
      for (int at = 0; at < 4; at++) values[4 * step + at] = int8_t((four >> 8 * at) - ZERO);
    }
  }

  static INLINE float prepare(const float* x, Prepared& to) { return to.round(x, ZERO); }

  // A group's integer sum is exact, and the groups join each float sum in their order.
  template <int ROWS>
  static __attribute__((noinline)) void multiply(const ChunkProduct& p) {
    const char *codes = p.codes, *ahead = p.ahead;
    const Words table = load_bits<Words>(p.table);
    const Int stride = p.step;
    Rows rows = p.x;
    for (Int g = 0; g < p.groups; g++, codes += GROUP_BYTES, rows.data += sizeof(Prepared) / 4) {
      auto x = [&](int r) { return (const Prepared*)rows[r]; };
      Words dots[ROWS][TILE_VECTORS];
      UNROLL for (int r = 0; r < ROWS; r++) {
        Words start = settled(splat_word(x(r)->start));
        UNROLL for (Words& dot : dots[r]) dot = start;
      }
      UNROLL for (int step = 0; step < STEPS; step++, ahead += stride) {
        asm volatile("" : "+r"(ahead)::"memory");  // to load again is cheaper than to spill
        prefetch_to_l2<GROUP_BYTES / STEPS * 5 / 4>(ahead);
        Words w[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) w[v] = read(codes, step, v, table);
        UNROLL for (int r = 0; r < ROWS; r++) {
          Words four = splat_word(x(r)->steps[step]);
          UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            dots[r][v] = add_dot<WIDE>(dots[r][v], w[v], four);
        }
      }
      Across* sums = p.sums;
      const Across& scales = p.factors.scales[g];
      UNROLL for (int r = 0; r < ROWS; r++) {
        Floats scale = splat(x(r)->scale);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
          Floats dot = __builtin_convertvector(total_of<WIDE>(dots[r][v]), Floats);
          sums[r][v] = fma(dot, scales[v] * scale, sums[r][v]);
        }
      }
    }
  }
};

// FP8's values do not fit int8, so they widen to floats and the inputs stay as they are.
// A group is [inputs][TILE_WIDTH].
struct Float8 {
  static constexpr int BITS = 8, GROUP = 16, ZERO = 0;
  static constexpr Int GROUP_BYTES = GROUP * TILE_WIDTH;
  using Prepared = float[GROUP];

  struct Operand {
    const ChunkProduct& p;

    INLINE void read(size_t k, Int, Across& row) const {
      prefetch_to_l2<TILE_WIDTH * 5 / 4>(p.ahead + k * p.step / 4);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        row[v] = load_e4m3_256ths(p.codes + k * TILE_WIDTH + v * LANES) *
                 p.factors.scales[k / GROUP][v];
    }
  };

  static void pack(const uint8_t* codes, Int column, char* group) {
    for (int k = 0; k < GROUP; k++) group[k * TILE_WIDTH + column] = codes[k];
  }

  static void unpack(const char* group, Int column, const uint8_t*, float* values) {
    for (int k = 0; k < GROUP; k++) {
      Floats near = load_e4m3_256ths(group + k * TILE_WIDTH + column / LANES * LANES);
      values[k] = near[column % LANES] * 256;
    }
  }

  static INLINE float prepare(const float* x, Prepared& to) {
    Floats sums{};
    UNROLL for (int at = 0; at < GROUP; at += LANES) {
      store(to + at, load(x + at) * 256.f);
      sums += load(x + at);
    }
    return sum_of(sums);
  }

  template <int ROWS>
  static void multiply(const ChunkProduct& p) {
    Rows sums{(float*)p.sums, TILE_WIDTH};
    Operand w{p};
    multiply_tile<ROWS, TILE_VECTORS, Operand>({p.x, w, 0, p.groups * GROUP, 0, sums, sums});
  }
};
