// The layouts of codes. Each packs a group, reads it back, prepares inputs and multiplies a chunk.
#pragma once

#include "inner_loop.h"

enum Values { SIGNED, UNSIGNED, TABLED };

template <class Layout>
struct IntegerMatmuls {
  template <int ROWS>
  static INLINE void multiply(const ChunkMatmul& p) {
    multiply_groups<Layout, ROWS>(p);
  }

  static INLINE void multiply_streams(const ChunkMatmul& p, Int streams, Int apart) {
    multiply_groups<Layout>(p, streams, apart);
  }
};

// A group is [words][TILE_WIDTH], where a word has a byte for each input of a step. Each word has
// one step in the low bits of its bytes. Their spare high bits, word after word, have the rest.
// Where a group's codes do not fill whole words, as at three bits, two vectors of outputs share
// theirs: the second vector's steps follow the first's.
template <int BITS_, int GROUP_, Values VALUES = SIGNED>
struct Integers : IntegerMatmuls<Integers<BITS_, GROUP_, VALUES>> {
  static constexpr int BITS = BITS_, GROUP = GROUP_, STEPS = GROUP / 4, SPARE = 8 - BITS;
  static constexpr bool TABLE = VALUES == TABLED, WIDE = TABLE || BITS == 8;
  static constexpr int ZERO = WIDE ? WIDE_ZERO : VALUES == SIGNED ? 1 << (BITS - 1) : 0;
  static constexpr bool HAS_ZERO = ZERO;
  static constexpr int SHARING = STEPS * BITS % 8 ? 2 : 1;  // vectors that share their words
  static constexpr Int WORDS = SHARING * STEPS * BITS / 8, ROW_VECTORS = TILE_VECTORS / SHARING;
  static constexpr Int GROUP_BYTES = WORDS * ROW_VECTORS * LANES * 4;
  static constexpr Int FETCH_BYTES = GROUP_BYTES / STEPS * 5 / 4;  // for a step, with its factors
  static constexpr uint32_t ONES = 0x01010101;
  using Prepared = RoundedGroup<GROUP>;

  // Calls piece(word, bits up from the code to the word, mask in the code) for each run of bits.
  template <class Piece>
  static INLINE void for_pieces(int step, Piece piece) {
    if (step < WORDS) return piece(step, 0, ((1 << BITS) - 1) * ONES);
    UNROLL for (int word = 0; word < WORDS; word++) {
      int at = word * SPARE - (step - WORDS) * BITS;  // of the word's spare bits, in the code
      int first = std::max(at, 0), end = std::min(at + SPARE, BITS);
      if (first < end) piece(word, BITS - at, ((1 << end) - (1 << first)) * ONES);
    }
  }

  static void pack(const uint8_t* codes, Int column, char* group) {
    Int v = column / LANES;
    uint32_t words[WORDS] = {};
    UNROLL for (int step = 0; step < SHARING * STEPS; step++)
      if (step / STEPS == v % SHARING)
        for_pieces(step, [&](int word, int up, uint32_t mask) __attribute__((always_inline)) {
          words[word] |= (load_bits<uint32_t>(codes + 4 * (step % STEPS)) & mask) << up;
        });
    UNROLL for (int at = 0; at < WORDS; at++) {
      uint32_t& to = ((uint32_t*)group)[(at * ROW_VECTORS + v / SHARING) * LANES + column % LANES];
      to = words[at] | (v % SHARING ? to : 0);  // columns are packed in ascending order
    }
  }

  static INLINE Words read(const char* group, int step, int v, Words table) {
    Words four{};
    step += v % SHARING * STEPS;
    for_pieces(step, [&](int word, int up, uint32_t mask) __attribute__((always_inline)) {
      four |= ((const Words*)group)[word * ROW_VECTORS + v / SHARING] >> up & mask;
    });
    return TABLE ? look_up(table, four) : four;
  }

  static INLINE Words read(const char* group, int step, int v, Words table, const Expanded&, Int) {
    return read(group, step, v, table);
  }

  static INLINE void expand(const Part& part, const char* chunk, Expanded& factors) {
    factors.read<GROUP>(part, chunk);
  }

  static void unpack(const char* group, Int column, const uint8_t* table, float* values) {
    for (int step = 0; step < STEPS; step++) {
      uint32_t four = read(group, step, column / LANES, load_bits<Words>(table))[column % LANES];
      for (int at = 0; at < 4; at++) values[4 * step + at] = int8_t((four >> 8 * at) - ZERO);
    }
  }

  static INLINE void prepare(const float* x, Prepared& to) { to.template round<WIDE, ZERO>(x); }

  // Products in pairs leave no unit free to split words, so many tiles share one widened copy.
  static constexpr bool WIDENS = PAIRED_SUMS && BITS < 8;
  static constexpr Int WIDEN_FROM_TILES = BITS == 4 && !TABLE ? 4 : 2;
};

// Two groups of a `Narrow` layout, whose first scale is so small an integer that its product with
// any value fits a byte. That is so for Q2_K and Q3_K. Multiplying by it as the codes are read
// leaves one float scale for 32 inputs, which saves a fifth of the work for many rows.
template <class Narrow, int OFFSETS>
struct Premultiplied : IntegerMatmuls<Premultiplied<Narrow, OFFSETS>> {
  static constexpr int BITS = Narrow::BITS, GROUP = 2 * Narrow::GROUP;
  static constexpr int ZERO = Narrow::ZERO ? 127 : 0;  // Q3_K's products are from -124 to 128
  static constexpr bool WIDE = false, HAS_ZERO = ZERO, WIDENS = true;
  static constexpr Int GROUP_BYTES = 2 * Narrow::GROUP_BYTES, FETCH_BYTES = Narrow::FETCH_BYTES;
  static constexpr Int WIDEN_FROM_TILES = 2;
  using Prepared = RoundedGroup<GROUP, OFFSETS>;

  // Each result fits its byte, so the carries between the two bytes of a half cancel.
  static INLINE Words read(const char* group, int step, int v, Words table, const Expanded& factors,
                           Int g) {
    int half = step / Narrow::STEPS;
    Words codes = Narrow::read(group + half * Narrow::GROUP_BYTES, step % Narrow::STEPS, v, table);
    WrappingHalves values = WrappingHalves(codes) - uint16_t(0x0101 * Narrow::ZERO);
    values *= WrappingHalves(factors.multipliers[2 * g + half][v]);
    return Words(values + uint16_t(0x0101 * ZERO));
  }

  static INLINE void expand(const Part& part, const char* chunk, Expanded& factors) {
    factors.read_apart(part, chunk);
  }

  static INLINE void prepare(const float* x, Prepared& to) { to.template round<WIDE, ZERO>(x); }
};

// FP8's values do not fit int8, so they widen to floats and the inputs stay as they are.
// A group is [inputs][TILE_WIDTH], and has no offset.
struct Float8 {
  static constexpr int BITS = 8, GROUP = 16, ZERO = 0;
  static constexpr Int GROUP_BYTES = GROUP * TILE_WIDTH;
  static constexpr bool WIDE = true, WIDENS = false;
  using Prepared = float[GROUP];

  struct Operand {
    const ChunkMatmul& p;

    INLINE void read(size_t k, Int, Across& row) const {
      prefetch_burst<TILE_WIDTH * 5 / 4>(p.ahead + k * p.step / 4);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        row[v] = load_e4m3_256ths(p.codes + k * TILE_WIDTH + v * LANES) *
                 p.factors->scales[k / GROUP][v];
    }
  };

  static void pack(const uint8_t* codes, Int column, char* group) {
    for (int k = 0; k < GROUP; k++) group[k * TILE_WIDTH + column] = codes[k];
  }

  static INLINE void expand(const Part& part, const char* chunk, Expanded& factors) {
    factors.read<GROUP>(part, chunk);
  }

  static void unpack(const char* group, Int column, const uint8_t*, float* values) {
    for (int k = 0; k < GROUP; k++) {
      Floats near = load_e4m3_256ths(group + k * TILE_WIDTH + column / LANES * LANES);
      values[k] = near[column % LANES] * 256;
    }
  }

  static INLINE void prepare(const float* x, Prepared& to) {
    UNROLL for (int at = 0; at < GROUP; at += LANES) store(to + at, load(x + at) * 256.f);
  }

  template <int ROWS>
  static void multiply(const ChunkMatmul& p) {
    Rows sums{(float*)p.sums, TILE_WIDTH};
    Operand w{p};
    multiply_tile<ROWS, TILE_VECTORS, Operand>({p.x, w, 0, p.groups * GROUP, 0, sums, sums});
  }

  static void multiply_streams(ChunkMatmul p, Int streams, Int apart) {
    for (Int s = 0; s < streams; s++, p.codes += apart, p.factors++, p.sums++) {
      p.ahead = p.codes + CHUNK_INPUTS * TILE_WIDTH, p.step = 4 * TILE_WIDTH;
      multiply<1>(p);
    }
  }
};
