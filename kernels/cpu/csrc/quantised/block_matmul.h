// Multiplies a panel in one of the layouts of blocks.h.
//
// The panel is taken a *section* of inputs at a time. The first tile of rows works out the
// section's bytes from its codes and keeps them, so the other tiles only multiply.
#pragma once

#include "blocks.h"

constexpr Int SECTION_INPUTS = 2048;
// A tile of more than WHOLE_ROWS takes half of a panel's vectors at a time, so that its integer
// sums and its float sums both stay in registers.
constexpr int WHOLE_ROWS = 3, HALF_VECTORS = TILE_VECTORS / 2;

struct Section {
  Across scales[SECTION_INPUTS / RUN_INPUTS];  // of each block
  Words bytes[2][SECTION_INPUTS / 4][HALF_VECTORS];  // of each half of the panel
};

// sums += x @ blocks, for one tile of rows
struct BlockMatmul {
  Rows x;          // at the section's first block
  Int first, end;  // the blocks, within the section
  Section* section;
  Across* sums;
  const char* ahead;  // memory to fetch meanwhile, `step` bytes for each four inputs
  Int step;
  // For a reader of codes, which takes one chunk at a time.
  const char* codes;
  const Expanded* factors;
};

// Where a tile gets its bytes: from the reader, from the reader to keep them too, or as kept.
enum Source { READ, READ_AND_KEEP, KEPT };

// Multiplies by VECTORS vectors of the panel, from `first_vector` on.
template <class Reader, int ROWS, int VECTORS, Source SOURCE>
__attribute__((noinline)) void multiply_blocks(BlockMatmul& p, Int first_vector) {
  using Block = RoundedGroup<Reader::BLOCK>;
  constexpr Int FETCH_BYTES = SOURCE == KEPT ? 2 * CACHE_LINE : Reader::Stored::FETCH_BYTES;
  constexpr Int RUNS = Reader::BLOCK / RUN_INPUTS;
  constexpr Int RUN_BYTES = RUN_INPUTS * TILE_WIDTH * Reader::Stored::BITS / 8;
  const char *codes = p.codes + first_vector * sizeof(Words), *ahead = p.ahead;
  const Int stride = ceil_div(p.step * VECTORS, TILE_VECTORS), end = p.end;
  const Expanded* factors = p.factors;
  const Across* scales = p.section->scales;
  auto* kept = p.section->bytes[first_vector / HALF_VECTORS] + p.first * RUNS * RUN_STEPS;
  const Block* x[ROWS];
  Floats sums[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    x[r] = (const Block*)p.x[r];
    UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = p.sums[r][first_vector + v];
  }
  for (Int block = p.first, run_in_chunk = 0; block < end; block++) {
    Words dots[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
      Words start = settled(splat_word(x[r][block].start));
      UNROLL for (Words& dot : dots[r]) dot = start;
    }
#pragma GCC unroll 1
    for (Int run = 0; run < RUNS; run++, run_in_chunk++, codes += RUN_BYTES)
      UNROLL for (int step = 0; step < RUN_STEPS; step++, ahead += stride, kept++) {
        asm volatile("" : "+r"(ahead));
        prefetch_burst<FETCH_BYTES * VECTORS / TILE_VECTORS>(ahead);
        Words w[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
          if constexpr (SOURCE == KEPT)
            w[v] = settled((*kept)[v]);
          else
            w[v] = settled(Reader::read(codes, step, v, *factors, run_in_chunk, first_vector + v));
          if (SOURCE == READ_AND_KEEP) (*kept)[v] = w[v];
        }
        UNROLL for (int r = 0; r < ROWS; r++)
          add_dots<true>(dots[r], w, splat_word(x[r][block].steps[run * RUN_STEPS + step]));
      }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Floats scale = scales[block][first_vector + v] * x[r][block].scale;
        sums[r][v] = fma(__builtin_convertvector(Ints(dots[r][v]), Floats), scale, sums[r][v]);
      }
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) p.sums[r][first_vector + v] = sums[r][v];
  p.ahead = ahead;
}

template <class Reader, int ROWS, Source SOURCE>
INLINE void multiply_blocks(BlockMatmul& p) {
  constexpr int VECTORS = ROWS > WHOLE_ROWS || SOURCE != READ ? HALF_VECTORS : TILE_VECTORS;
  for (Int v = 0; v < TILE_VECTORS; v += VECTORS)
    multiply_blocks<Reader, ROWS, VECTORS, SOURCE>(p, v);
}

template <class Reader>
struct Blocks {
  static constexpr int GROUP = Reader::BLOCK, ZERO = 128;
  using Prepared = RoundedGroup<GROUP>;
  // Rows are read in long runs, so they need not stay in the L2 cache.
  static constexpr Int BAND_TILES = 44;

  static INLINE void prepare(const float* x, Prepared& to) { to.template round<true, ZERO>(x); }

  static void multiply(const Part& part, const PanelMatmul& p) {
    // A tile that goes by halves reaches a chunk's end when only half of its fetching is done.
    Int near_bytes = 4096 + (p.rows > WHOLE_ROWS ? part.chunk_bytes / 2 : 0);
    Int passes = ceil_div(p.rows, TILE_ROWS);
    BlockMatmul tile;
    tile.ahead = passes == 1 ? p.panel + near_bytes : p.next;
    tile.step = ceil_div(part.panel_bytes, passes * part.inputs / 4);
    for (Int top = 0, bands = ceil_div(p.rows, BAND), rows; bands; top += rows) {
      rows = ceil_div(p.rows - top, bands--);
      PanelMatmul band = p;
      band.x = p.x.from(top);
      band.out = p.out.from(top);
      band.rows = rows;
      multiply_band(part, band, tile);
    }
  }

  static void multiply_streams(const Part& part, const StreamsMatmul& p) {
    for (Int s = 0; s < p.streams; s++) {
      const char* panel = p.panel + s * p.panels_apart * part.panel_bytes;
      const float* bias = p.bias ? p.bias + s * p.outputs().stride : nullptr;
      multiply(part, {{p.x}, 1, panel, panel, bias, p.outputs().from(s), 0, TILE_WIDTH});
    }
  }

 private:
  static constexpr Int BAND = BAND_TILES * TILE_ROWS, BLOCK_WIDTH = sizeof(Prepared) / 4;
  static constexpr Int EACH_CHUNK = CHUNK_INPUTS / GROUP;  // blocks
  // A few tiles take sections of one chunk, which stay in the L1 cache. More tiles take whole
  // sections from the L2 cache, so that each reads long runs of its rows.
  static constexpr Int FEW_TILES = 6;

  static INLINE void multiply_band(const Part& part, const PanelMatmul& p, BlockMatmul& tile) {
    Int tiles = ceil_div(p.rows, TILE_ROWS), fewest = p.rows / tiles, taller = p.rows % tiles;
    Int all_blocks = part.inputs / GROUP;
    Int each = tiles == 1 || tiles > FEW_TILES ? SECTION_INPUTS / GROUP : EACH_CHUNK;
    Section section;
    Across sums[BAND];
    tile.section = &section;
    for (Int first = 0; first < all_blocks; first += each) {
      Int blocks = std::min(each, all_blocks - first);
      bool last = first + blocks == all_blocks;
      const char* chunk = p.panel + first / EACH_CHUNK * part.chunk_bytes;
      for (Int index = 0, row = 0, rows; index < tiles; index++, row += rows) {
        rows = fewest + (index < taller);
        tile.x = p.x.from(row, first * BLOCK_WIDTH);
        tile.sums = blocks == all_blocks ? sums : sums + row;
        if (first == 0) start_sums(p.bias, rows, as_rows(tile.sums));
        if (last) prefetch_outputs(p.out.from(row), rows);
        if (index == 0)
          multiply_codes(part, chunk, blocks, tile, rows, tiles > 1);
        else
          multiply_kept(blocks, tile, rows);
        if (last) store_sums(as_rows(tile.sums), rows, p.first, p.end, p.out.from(row));
      }
    }
  }

  // The first tile's pass, which fills the section if it is `shared` with other tiles.
  static INLINE void multiply_codes(const Part& part, const char* chunk, Int blocks,
                                    BlockMatmul& tile, Int rows, bool shared) {
    Expanded factors;
    tile.factors = &factors;
    for (tile.first = 0; tile.first < blocks; tile.first = tile.end, chunk += part.chunk_bytes) {
      tile.end = std::min(tile.first + EACH_CHUNK, blocks);
      tile.codes = chunk + part.codes_at;
      Reader::expand(part, chunk, factors, tile.section->scales + tile.first);
      if (shared)
        with_shared_rows(rows, [&](auto n) { multiply_blocks<Reader, n, READ_AND_KEEP>(tile); });
      else
        with_constant(rows, [&](auto n) { multiply_blocks<Reader, n, READ>(tile); });
    }
  }

  static INLINE void multiply_kept(Int blocks, BlockMatmul& tile, Int rows) {
    tile.first = 0;
    tile.end = blocks;
    with_shared_rows(rows, [&](auto n) { multiply_blocks<Reader, n, KEPT>(tile); });
  }

  // Where there are several tiles, each has at least half of TILE_ROWS.
  template <class Body>
  static INLINE void with_shared_rows(Int rows, Body body) {
    with_constant<TILE_ROWS, (TILE_ROWS + 1) / 2>(rows, body);
  }
};
