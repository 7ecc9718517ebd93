// A packed weight is a run of panels. A panel holds TILE_WIDTH outputs as [inputs][TILE_WIDTH], so
// a matmul reads the whole matrix in the order of its addresses.
#pragma once

#include "part.h"

// Where a matmul's inputs are rounded to bfloat16 (core/pairs.h), a panel of bfloat16 weights is
// PAIRED: it is [inputs / 2][TILE_WIDTH][2], and each lane of either operand holds two inputs.
constexpr bool PAIRED = USES_PAIRS && std::is_same_v<Weight, BFloat16>;
constexpr Int ROW_INPUTS = PAIRED ? 2 : 1;

// Bfloat16 weights that are not PAIRED are stored as two interleaved vectors. A shift widens the
// first vector to floats, and a mask widens the second.
constexpr bool INTERLEAVED = std::is_same_v<Weight, BFloat16> && !PAIRED;

struct Panel {
  static constexpr Int ROW_BYTES = ROW_INPUTS * TILE_WIDTH * sizeof(Weight);

  const Weight* data;
  const char* ahead;  // memory to fetch meanwhile, `step` bytes for each row
  Int step;

  // `Matmul` in tile.h calls this for row k. It ignores the column, as a panel is one tile wide.
  INLINE void read(Int k, Int, Floats (&row)[TILE_VECTORS]) const {
    prefetch<ROW_BYTES>(ahead + k * step);
    widen(data, k, row);
  }

  static INLINE void widen(const Weight* data, Int k, Floats* row) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      if constexpr (PAIRED) {
        row[v] = load_bits<Floats>(data + 2 * (k * TILE_WIDTH + v * LANES));
      } else if constexpr (INTERLEAVED) {
        Words pairs = load_bits<Words>(data + k * TILE_WIDTH + v / 2 * 2 * LANES);
        row[v] = Floats(v % 2 ? pairs & 0xFFFF0000 : pairs << 16);
      } else {
        row[v] = load(data + k * TILE_WIDTH + v * LANES);
      }
    }
  }
};

// Reads one panel of each stream as if they were a single wide panel. A stream is a run of
// consecutive panels, and `StreamsMatmul` in part.h says why Zen 3 reads several at once.
struct SideBySide : Panel {
  Int apart;  // the number of weights from one stream's panel to the next stream's

  template <int VECTORS>
  INLINE void read(Int k, Int, Floats (&row)[VECTORS]) const {
    UNROLL for (int s = 0; s < VECTORS / TILE_VECTORS; s++)
      widen(data + s * apart, k, row + s * TILE_VECTORS);
  }
};

template <>
constexpr bool IN_PAIRS<Panel> = PAIRED;
template <>
constexpr bool IN_PAIRS<SideBySide> = PAIRED;

// Indexes one output's weights within its panel.
struct Column {
  Weight* data;

  Weight& operator[](size_t k) const {
    return data[k / ROW_INPUTS * ROW_INPUTS * TILE_WIDTH + k % ROW_INPUTS];
  }
};

// Weights that are not quantised.
struct Plain {
  Weight* data;
  Int inputs;

  Int depth() const { return ceil_div(inputs, ROW_INPUTS); }  // a panel's rows
  Weight* panel(Int index) const { return data + index * depth() * ROW_INPUTS * TILE_WIDTH; }

  Column column(Int output) const {
    Int at = output % TILE_WIDTH;
    // In each pair of vectors, lane i of the first is stored at 2i, and of the second at 2i + 1.
    if (INTERLEAVED) at = at / (2 * LANES) * (2 * LANES) + at % LANES * 2 + at / LANES % 2;
    return {panel(output / TILE_WIDTH) + at * ROW_INPUTS};
  }

  void read_row(Int output, float scale, float* out) const {
    Column weights = column(output);
    // VECTOR_BODY declares `at`, a vector's offset, and `lanes`, how many of its lanes are used.
    for_vectors(inputs, [&] VECTOR_BODY {
      Weight gathered[LANES] = {};
      for (Int lane = 0; lane < lanes; lane++) gathered[lane] = weights[at + lane];
      store(out + at, load(gathered) * scale, lanes);
    });
  }

  // Copies one row of inputs to `to`, and rounds it to bfloat16 if the panels are PAIRED.
  void prepare(const float* x, float* to) const {
    if (!PAIRED) return (void)std::copy_n(x, inputs, to);
    for_vectors(inputs, [&] VECTOR_BODY { store((BFloat16*)to + at, load(x + at, lanes)); });
  }

  // Multiplies the rows by one panel, in passes of at most TILE_ROWS rows. A single pass prefetches
  // NEAR_BYTES ahead of itself, and several passes each prefetch a share of the next panel. If only
  // some of the panel's outputs are wanted, a pass writes to `spare` and copies those out.
  void multiply(const PanelMatmul& p) const {
    constexpr Int NEAR_BYTES = 4096;
    Int passes = ceil_div(p.rows, TILE_ROWS);
    bool whole = p.end - p.first == TILE_WIDTH;
    const char* ahead = passes == 1 ? p.panel + NEAR_BYTES : p.next;
    Panel panel{(const Weight*)p.panel, ahead, ceil_div(Panel::ROW_BYTES, passes)};
    Rows bias{(float*)p.bias, 0};
    alignas(Floats) float spare[TILE_ROWS][TILE_WIDTH];
    for (Int row = 0, count; passes; passes--, row += count) {
      count = ceil_div(p.rows - row, passes);
      prefetch_outputs(p.out.from(row), count);
      Rows target = whole ? p.out.from(row) : Rows{spare[0], TILE_WIDTH};
      ::multiply<TILE_VECTORS>(Matmul<Panel>{p.x.from(row), panel, 0, depth(), 0, bias, target},
                               count);
      for (Int r = 0; r < count && !whole; r++)
        std::copy(spare[r] + p.first, spare[r] + p.end, p.out[row + r] + p.first);
      panel.ahead += panel.step * depth();
    }
  }

  void multiply_streams(const StreamsMatmul& p) const {
    alignas(Floats) float memory[MAX_STREAMS * TILE_WIDTH];
    Rows sums{memory, TILE_WIDTH};
    SideBySide panels{{(const Weight*)p.panel}, panel(p.panels_apart) - panel(0)};
    Matmul<SideBySide> matmul{{p.x}, panels, 0, depth(), 0, sums, sums};
    p.start(sums);
    if (p.streams == 2) multiply_tile<1, 2 * TILE_VECTORS>(matmul);
    if (p.streams == 3) multiply_tile<1, 3 * TILE_VECTORS>(matmul);
    if (p.streams == 4) multiply_tile<1, 4 * TILE_VECTORS>(matmul);
    p.finish(sums);
  }
};

// A quantised matrix is a list of *parts*, each a run of outputs in one format (part.h).
struct Matrix {
  void* data;   // this is the plain weights if `parts` is 0, and otherwise an array of `Part`
  float* bias;  // padded to whole panels, or null
  Int outputs, inputs, parts;

  Int panels() const { return ceil_div(outputs, TILE_WIDTH); }
  Plain plain() const { return {(Weight*)data, inputs}; }
  const Part* begin() const { return (const Part*)data; }
  const Part* end() const { return begin() + parts; }

  // Returns the part that holds an output. The last part stands for any output beyond it.
  const Part& part_of(Int output) const {
    auto earlier = [&](const Part& part) { return part.end <= output; };
    return *std::partition_point(begin(), end() - 1, earlier);
  }

  const char* panel(Int index) const {
    return parts ? part_of(index * TILE_WIDTH).panel(index) : (const char*)plain().panel(index);
  }

  void read_row(Int output, float scale, float* out) const {
    if (!parts) return plain().read_row(output, scale, out);
    const Part& part = part_of(output);
    char* panel = part.panel(output / TILE_WIDTH);
    if (part.routines) return part.routines->read_row(part, panel, output % TILE_WIDTH, scale, out);
    Plain{(Weight*)panel, inputs}.read_row(output % TILE_WIDTH, scale, out);
  }

  // A matmul reads each row of inputs as `prepare` wrote it, in this many floats.
  Int prepared_width() const {
    return round_up(parts ? end()[-1].prepared_end : plain().depth(), LANES);
  }

  Int band_tiles() const { return parts && begin()->routines ? begin()->routines->band_tiles : 0; }

  void prepare(const float* x, float* to) const {
    if (!parts) return plain().prepare(x, to);
    Int done = 0;
    for (const Part& part : *this) {
      if (part.prepared_end == done) continue;  // it shares an earlier part's prepared inputs
      if (part.routines)
        part.routines->prepare(part, x, to + part.prepared_at);
      else
        plain().prepare(x, to + part.prepared_at);
      done = part.prepared_end;
    }
  }

  // out = x @ panel(index), while the panel that the caller will ask for next is fetched.
  void multiply(Rows x, Int rows, Int index, Rows out, const Matrix& next, Int next_index) const {
    Int column = index * TILE_WIDTH;
    const char* ahead = next.panel(next_index);
    auto matmul = [&](Rows x, const char* panel, Int first, Int end) {
      first = std::max<Int>(first - column, 0), end = std::min(end - column, TILE_WIDTH);
      return PanelMatmul{x, rows, panel, ahead, bias ? bias + column : nullptr, out, first, end};
    };
    if (!parts) return plain().multiply(matmul(x, panel(index), 0, outputs));
    for (auto part = &part_of(column); part < end() && part->first < column + TILE_WIDTH; part++) {
      auto p = matmul(x.from(0, part->prepared_at), part->panel(index), part->first, part->end);
      part->routines ? part->routines->multiply(*part, p) : plain().multiply(p);
    }
  }

  // Returns how many panels one task takes: a *bundle*. It is as large as still leaves each thread
  // several tasks.
  static Int bundle_size(Int panels, Int threads) {
    return std::clamp<Int>(panels / (6 * threads), 1, MAX_STREAMS);
  }

  // Fills the bundle's columns of `out`, and prefetches `next_bundle` of `next`. A bundle is
  // usually `size` consecutive panels.
  //
  // One row on Zen 3 is the exception. Bundles [first, end) lie wholly within one format. Their
  // panels are cut into `size` streams of equal length, and bundle `first + i` takes panel i of
  // each stream.
  void multiply_bundle(Rows x, Int rows, Int bundle, Int size, Rows out, const Matrix& next,
                       Int next_bundle) const {
    const Part* part = parts ? &part_of(bundle * size * TILE_WIDTH) : nullptr;
    Int first = part ? ceil_div(part->first, size * TILE_WIDTH) : 0;
    Int end = (part ? part->end : outputs) / (size * TILE_WIDTH);
    if (LIKE_ZEN3 && size > 1 && rows == 1 && first <= bundle && bundle < end) {
      Int index = first * size + bundle - first, column = index * TILE_WIDTH;
      StreamsMatmul p{x[0] + (part ? part->prepared_at : 0), panel(index), size, end - first,
                       bias ? bias + column : nullptr, out[0] + column};
      if (part && part->routines) return part->routines->multiply_streams(*part, p);
      return plain().multiply_streams(p);
    }
    Int last = std::min((bundle + 1) * size, panels()) - 1;
    for (Int index = bundle * size; index <= last; index++)
      multiply(x, rows, index, out.from(0, index * TILE_WIDTH), index < last ? *this : next,
               index < last ? index + 1 : next_bundle * size);
  }
};
