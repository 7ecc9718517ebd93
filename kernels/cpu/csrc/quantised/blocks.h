// Layouts in which weights and inputs each have one scale for a *block* of inputs, so that a block
// is a single integer sum. Q8_0 is so already. Q4_K and Q6_K are rounded to blocks of 128, which
// keeps the float work out of the inner loop, and each of their readers says what it rounds.
//
// A weight is a byte, 128 more than its multiple of the block's scale. A *reader* works that byte
// out from the stored code, in the same way for any number of rows. Its `expand` widens a chunk's
// factors and its blocks' scales. Its `read` takes the codes of vector `v` from `run`, and the
// factors of vector `vector` for the run of that `index`.
#pragma once

#include "layouts.h"

constexpr int BLOCK_SHIFT = 7, BLOCK_INPUTS = 1 << BLOCK_SHIFT;  // of the K types
constexpr int CHUNK_BLOCKS = CHUNK_INPUTS / BLOCK_INPUTS;
// The inner loop is unrolled over a *run* of inputs.
constexpr int RUN_INPUTS = 32, RUN_STEPS = RUN_INPUTS / 4, BLOCK_RUNS = BLOCK_INPUTS / RUN_INPUTS;

// Rearranges the bytes within each lane. `order` has the index of each byte's source.
INLINE Words shuffle_lanes(Ints x, uint32_t order) {
  return look_up(Words(x), order + 0x04040404 * Words(lane_numbers() & 3));
}
INLINE Words low_half_twice(Ints x) { return shuffle_lanes(x, 0x01000100); }
INLINE Words low_byte_four_times(Ints x) { return shuffle_lanes(x, 0); }

INLINE Floats nearest_integer(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }
INLINE Floats magnitude(Floats x) { return max(x, -x); }

template <int BLOCK>
INLINE void load_block_scales(const Float16* from, Across* scales) {
  UNROLL for (Int block = 0; block < CHUNK_INPUTS / BLOCK; block++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++, from += LANES) scales[block][v] = load(from);
}

// Q8_0 keeps its blocks of 32. Blocks of 128 cost SmolLM2-1.7B half a percent of perplexity.
struct ReadBytes {
  using Stored = Integers<8, RUN_INPUTS>;
  static constexpr int BLOCK = RUN_INPUTS;

  static INLINE Words read(const char* run, int step, int v, const Expanded&, Int, Int) {
    return ((const Words*)run)[step * TILE_VECTORS + v];
  }

  static INLINE void expand(const Part& part, const char* chunk, Expanded&, Across* scales) {
    load_block_scales<BLOCK>((const Float16*)(chunk + part.scales[0].at), scales);
  }
};

// Q4_K. As it is packed, each run's scale and minimum are rounded to multiples of the block's
// scale. The codes stay, and a byte costs one multiplication and one addition. Rounding each weight
// instead would be a little closer, but then a lone row would wait for arithmetic.
struct ReadFourBits {
  using Stored = Integers<4, RUN_INPUTS, UNSIGNED>;
  static constexpr int BLOCK = BLOCK_INPUTS;

  // Where the rounded factors lie in a chunk. They take the same room as the file's.
  static constexpr Factor SLOPES{Factor::INT8, 5, 0}, MINIMUMS{Factor::INT8, 5, 8 * TILE_WIDTH};
  static constexpr Factor SCALES{Factor::FLOAT16, BLOCK_SHIFT, 16 * TILE_WIDTH};

  // Each result fits its byte, so nothing carries from one byte of a half to the other.
  static INLINE Words read(const char* run, int step, int v, const Expanded& factors, Int index,
                           Int vector) {
    auto codes = WrappingHalves(Stored::read(run, step, v, Words{}));
    return Words(codes * WrappingHalves(factors.multipliers[index][vector]) +
                 WrappingHalves(factors.addends[index][vector]));
  }

  static INLINE void expand(const Part&, const char* chunk, Expanded& factors, Across* scales) {
    for (Int run = 0; run < CHUNK_BLOCKS * BLOCK_RUNS; run++)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        const char* at = chunk + run * TILE_WIDTH + v * LANES;
        factors.multipliers[run][v] = low_half_twice(load_bytes(at + SLOPES.at));
        factors.addends[run][v] = low_byte_four_times(128 - load_bytes(at + MINIMUMS.at));
      }
    load_block_scales<BLOCK>(scales_at(chunk, 0, 0), scales);
  }

  // Replaces the file's factors in a packed chunk by the rounded ones.
  static void round(const Part& part, char* chunk) {
    Expanded file;
    file.read<RUN_INPUTS>(part, chunk);
    for (Int block = 0; block < CHUNK_BLOCKS; block++)
      for (int v = 0; v < TILE_VECTORS; v++) {
        Floats scale = best_scale(file, block, v);
        store(scales_at(chunk, block, v), scale);
        for (Int run = block * BLOCK_RUNS; run < (block + 1) * BLOCK_RUNS; run++) {
          Fit fit(file.scales[run][v], file.offsets[run][v], scale);
          char* at = chunk + run * TILE_WIDTH + v * LANES;
          store_low_bytes(at + SLOPES.at, __builtin_convertvector(fit.slope, Ints));
          store_low_bytes(at + MINIMUMS.at, __builtin_convertvector(fit.minimum, Ints));
        }
      }
  }

  // Returns the part with its rounded factors, for code that reads any 4-bit part.
  static Part rounded(Part part) {
    part.scales[0] = SLOPES;
    part.offsets[0] = MINIMUMS;
    part.scales[1] = part.offsets[1] = SCALES;
    return part;
  }

 private:
  static INLINE Float16* scales_at(const char* chunk, Int block, int v) {
    return (Float16*)(chunk + SCALES.at) + block * TILE_WIDTH + v * LANES;
  }

  // The integers for which scale x (slope x code - minimum) comes nearest to step x code - offset,
  // while every code stays within 127 of 0. `error` is the mean square of the difference, for codes
  // that are spread about their middle as those of normally distributed weights are.
  struct Fit {
    static constexpr float MIDDLE = 7.5f, VARIANCE = 13;
    Floats slope, minimum, error;

    Fit(Floats step, Floats offset, Floats scale) {
      slope = min(max(nearest_integer(step / scale), splat(-16)), splat(16));
      Floats slope_error = slope * scale - step, span = 15 * slope;
      minimum = nearest_integer((offset + MIDDLE * slope_error) / scale);
      minimum = min(max(minimum, max(span, Floats{}) - 127), min(span, Floats{}) + 127);
      Floats middle_error = MIDDLE * slope_error + offset - minimum * scale;
      error = VARIANCE * slope_error * slope_error + middle_error * middle_error;
    }
  };

  // Tries float16 scales from the finest that holds the block's weights to about 1.5 times that.
  static Floats best_scale(const Expanded& file, Int block, int v) {
    constexpr int TRIALS = 24;
    constexpr float LEAST_FLOAT16 = 0x1p-24f;
    const Across* steps = file.scales + block * BLOCK_RUNS;
    const Across* offsets = file.offsets + block * BLOCK_RUNS;
    Floats peak{}, best = splat(1), least_error = splat(INF);
    for (Int run = 0; run < BLOCK_RUNS; run++) {
      Floats first = -offsets[run][v], last = first + 15 * steps[run][v];
      peak = max(peak, max(magnitude(first), magnitude(last)));
    }
    for (int trial = 0; trial < TRIALS; trial++) {
      Float16 narrowed[LANES];
      store(narrowed, max(peak * ((0.98f + 0.02f * trial) / 127), splat(LEAST_FLOAT16)));
      Floats scale = load(narrowed), error{};
      for (Int run = 0; run < BLOCK_RUNS; run++)
        error += Fit(steps[run][v], offsets[run][v], scale).error;
      best = error < least_error ? scale : best;
      least_error = min(error, least_error);
    }
    return best;
  }
};

// Q6_K, which is stored as the file has it. A code times its int8 scale is from -4064 to 4096, and
// each such product is rounded to a multiple of -32 as it is read.
struct ReadSixBits {
  using Stored = Integers<6, RUN_INPUTS / 2>;
  static constexpr int BLOCK = BLOCK_INPUTS;

  // The bytes are worked out in the high bytes of halves, whose low bytes are fractions.
  static INLINE Words read(const char* run, int step, int v, const Expanded& factors, Int index,
                           Int vector) {
    int half = step / Stored::STEPS;
    run += half * Stored::GROUP_BYTES;
    auto codes = WrappingHalves(Stored::read(run, step % Stored::STEPS, v, Words{}));
    auto slope = WrappingHalves(factors.multipliers[2 * index + half][vector]);
    auto base = WrappingHalves(factors.addends[2 * index + half][vector]);
    WrappingHalves even = base - (codes & 255) * slope, odd = base - (codes >> 8) * slope;
    return (Words(odd) & 0xFF00FF00) | Words(even >> 8);
  }

  static INLINE void expand(const Part& part, const char* chunk, Expanded& factors,
                            Across* scales) {
    constexpr uint16_t ZERO_AND_A_HALF = 0x8080;
    const char* fine = chunk + part.scales[0].at;
    for (Int g = 0; g < CHUNK_INPUTS / Stored::GROUP; g++)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++, fine += LANES) {
        WrappingHalves slope = WrappingHalves(low_half_twice(load_bytes(fine))) * 8;
        factors.multipliers[g][v] = Words(slope);
        factors.addends[g][v] = Words(slope * uint16_t(Stored::ZERO) + ZERO_AND_A_HALF);
      }
    auto coarse = (const Float16*)(chunk + part.scales[1].at);
    for (Int block = 0; block < CHUNK_BLOCKS; block++)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        scales[block][v] = load(coarse + v * LANES) * -32.f;
  }
};
