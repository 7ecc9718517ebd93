// A part is a run of a matrix's outputs that share one format. quantised.py fills these structs.
// The routines are in a second library, quantised/, so that only a quantised model compiles them.
//
// A part has whole panels, aligned with the matrix's. A panel is a run of chunks of CHUNK_INPUTS.
// A chunk holds its factors, each as [spans][TILE_WIDTH], and then its codes: all one stream.
#pragma once

#include "tile.h"

constexpr Int CHUNK_INPUTS = 256;

// Where a scale or an offset lies in each chunk. `Factor` in kernels/quantised.py explains it.
struct Factor {
  // Those of SCALE_DTYPES, and then the halves of a byte that a scale and an offset share. In ODD,
  // a byte's halves serve the two halves of its span, and a half n stands for 2n + 1.
  enum Number : Int { FLOAT32, FLOAT16, BFLOAT16, INT8, E4M3, E8M0, LOW_NIBBLE, HIGH_NIBBLE, ODD };

  Number number;
  Int shift;  // its span is 1 << shift inputs
  Int at;     // its byte offset in a chunk, or -1 if the format has no such factor
};

// out[:, first:end] = bias + x @ panel. Memory and arithmetic must overlap: a lone pass over the
// panel fetches just ahead of itself, and several passes share the fetching of the next panel.
struct PanelMatmul {
  Rows x;
  Int rows;
  const char *panel, *next;
  const float* bias;
  Rows out;
  Int first, end;
};

// Prefetches a panel's outputs for writing. They were last read by another core, or long ago.
INLINE void prefetch_outputs(Rows out, Int rows) {
  for (Int r = 0; r < rows; r++)
    UNROLL for (Int at = 0; at < TILE_WIDTH; at += CACHE_LINE / 4)
      __builtin_prefetch(out[r] + at, 1);
}

INLINE void start_sums(const float* bias, Int rows, Rows sums) {
  for (Int r = 0; r < rows; r++)
    UNROLL for (Int at = 0; at < TILE_WIDTH; at += LANES)
      store(sums[r] + at, bias ? load(bias + at) : Floats{});
}

INLINE void store_sums(Rows sums, Int rows, Int first, Int end, Rows out) {
  for (Int r = 0; r < rows; r++) {
    if (end - first == TILE_WIDTH)
      UNROLL for (Int at = 0; at < TILE_WIDTH; at += LANES) store(out[r] + at, load(sums[r] + at));
    else
      std::copy(sums[r] + first, sums[r] + end, out[r] + first);
  }
}

// A matmul of one row leaves a core waiting for memory. Zen 3 is served fastest from several
// addresses at once, with no software prefetch, so there the row is multiplied by a panel of each
// of several *streams*. That can halve the speed of Zen 5, whatever its instructions. The bits are
// the same either way.
#if __znver3__ && !__AVX512F__ || defined(AS_ON_ZEN3)
constexpr bool LIKE_ZEN3 = true;
#else
constexpr bool LIKE_ZEN3 = false;
#endif
constexpr Int MAX_STREAMS = 4;

struct StreamsMatmul {
  float* x;
  const char* panel;  // of the first stream, as are `bias` and `out`
  Int streams, panels_apart;
  const float* bias;
  float* out;

  Rows outputs() const { return {out, panels_apart * TILE_WIDTH}; }

  // `sums` has a row for each stream.
  INLINE void start(Rows sums) const {
    prefetch_outputs(outputs(), streams);
    for (Int s = 0; s < streams; s++)
      start_sums(bias ? bias + s * outputs().stride : nullptr, 1, sums.from(s));
  }

  INLINE void finish(Rows sums) const { store_sums(sums, streams, 0, TILE_WIDTH, outputs()); }
};

struct Part;

// The functions of one quantised layout. The library in quantised/ supplies them.
struct Routines {
  void (*prepare)(const Part&, const float* x, float* to);
  void (*multiply)(const Part&, const PanelMatmul&);
  void (*multiply_streams)(const Part&, const StreamsMatmul&);
  void (*read_row)(const Part&, const char* panel, Int column, float scale, float* out);
  Int band_tiles;  // a band of rows should have this many tiles, even if it overflows the L2 cache
};

struct Part {
  const Routines* routines;  // null if the part is not quantised
  char* data;
  Int first, end, inputs;
  Int panel_bytes, chunk_bytes, codes_at;
  Factor scales[2], offsets[2];
  Int centre;  // add this to a stored value to get the table's value
  const uint8_t* table;
  const int32_t* order;
  // In a prepared row: where its inputs are, and how far this and all earlier parts have filled it.
  // Parts that round their inputs alike share them.
  Int prepared_at, prepared_end;

  char* panel(Int index) const { return data + (index - first / TILE_WIDTH) * panel_bytes; }
};
