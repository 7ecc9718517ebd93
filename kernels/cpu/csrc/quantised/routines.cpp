// What is done to a quantised part, for each layout of its codes.
#include "layouts.h"

// A factor as `Codes` has it.
struct GivenFactor {
  const char* values;
  Int spans, span;
};

// Whole panels of a part, as `Codes` has them.
struct Piece {
  const uint8_t* codes;
  const uint8_t* stored;  // what to store for each code, or null for the code itself
  Int rows;
  char* panels;
  GivenFactor factors[4];
};

struct Bases {
  const Across* bases;

  INLINE void read(Int group, Int, Across& row) const {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) row[v] = bases[group][v];
  }
};

INLINE void begin(const float* bias, Int rows, Across* sums) {
  for (Int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      sums[r][v] = bias ? load(bias + v * LANES) : Floats{};
}

// sums += totals @ bases, where a total is the sum of a group's inputs
inline void add_bases(Rows totals, Int rows, const Expanded& factors, Int groups, Across* sums) {
  Rows into{(float*)sums, TILE_WIDTH};
  multiply<TILE_VECTORS>(Product<Bases>{totals, {factors.bases}, 0, groups, 0, into, into}, rows);
}

INLINE void finish(const Across* sums, Int rows, Int first, Int end, Rows out) {
  for (Int r = 0; r < rows; r++) {
    if (end - first == TILE_WIDTH)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(out[r] + v * LANES, sums[r][v]);
    else
      std::copy((float*)sums[r] + first, (float*)sums[r] + end, out[r] + first);
  }
}

template <class Number>
void copy_column(const char* from, Int stride, char* to) {
  for (Int row = 0; row < TILE_WIDTH; row++) ((Number*)to)[row] = ((Number*)from)[row * stride];
}

inline void pack_factor(const Factor& factor, const GivenFactor& given, Int row, Int input,
                        char* chunk) {
  Int size = size_of(factor.number);
  auto copy = size == 1 ? copy_column<int8_t> : size == 2 ? copy_column<int16_t> : copy_column<int>;
  for (Int at = 0; at < CHUNK_INPUTS >> factor.shift; at++) {
    Int span = std::min((input + (at << factor.shift)) / given.span, given.spans - 1);
    copy(given.values + (row * given.spans + span) * size, given.spans,
         chunk + factor.at + at * TILE_WIDTH * size);
  }
}

// A prepared row has the layout's groups, and then the sum of each.
template <class Layout>
struct RoutinesOf {
  using Prepared = typename Layout::Prepared;
  static constexpr Int GROUP = Layout::GROUP, GROUP_WIDTH = sizeof(Prepared) / sizeof(float);

  // Calls body(bytes into the panel, first group, groups).
  template <class Body>
  static INLINE void for_chunks(const Part& part, Body body) {
    constexpr Int EACH = CHUNK_INPUTS / GROUP;
    Int groups = ceil_div(part.inputs, GROUP);
    for (Int first = 0, at = 0; first < groups; first += EACH, at += part.chunk_bytes)
      body(at, first, std::min(EACH, groups - first));
  }

  static void pack(const Part& part, const Piece& piece) {
    for (Int panel = 0; panel < piece.rows / TILE_WIDTH; panel++)
      for_chunks(part, [&](Int at, Int first, Int groups) {
        char* chunk = piece.panels + panel * part.panel_bytes + at;
        for (int i = 0; i < 4; i++)
          if (const Factor& factor = (i < 2 ? part.scales : part.offsets)[i % 2]; factor.at >= 0)
            pack_factor(factor, piece.factors[i], panel * TILE_WIDTH, first * GROUP, chunk);
        Int count = std::min(CHUNK_INPUTS, part.inputs - first * GROUP);
        uint8_t codes[CHUNK_INPUTS] = {};
        for (Int column = 0; column < TILE_WIDTH; column++) {
          auto from = piece.codes + (panel * TILE_WIDTH + column) * part.inputs + first * GROUP;
          if (auto stored = piece.stored)
            for (Int k = 0; k < count; k++) codes[k] = stored[from[k]];
          else
            memcpy(codes, from, count);
          char* to = chunk + part.codes_at;
          for (Int g = 0; g < groups; g++)
            Layout::pack(codes + g * GROUP, column, to + g * Layout::GROUP_BYTES);
        }
      });
  }

  static void read_row(const Part& part, const char* panel, Int column, float scale, float* out) {
    for_chunks(part, [&](Int at, Int first, Int groups) {
      Expanded factors;
      factors.read(part, panel + at, GROUP, groups);
      for (Int g = 0, k = first * GROUP; g < groups; g++) {
        float values[GROUP], step = ((float*)factors.scales[g])[column];
        float base = Expanded::has_bases(part) ? ((float*)factors.bases[g])[column] : 0;
        const char* codes = panel + at + part.codes_at + g * Layout::GROUP_BYTES;
        Layout::unpack(codes, column, part.table, values);
        for (Int i = 0; i < GROUP && k < part.inputs; i++, k++)
          out[part.order ? part.order[k] : k] = (values[i] * step + base) * scale;
      }
    });
  }

  static void prepare(const Part& part, const float* x, float* to) {
    Int groups = ceil_div(part.inputs, GROUP);
    for (Int g = 0; g < groups; g++) {
      const float* from = x + g * GROUP;
      float gathered[GROUP];
      if (part.order || (g + 1) * GROUP > part.inputs) {
        for (Int i = 0, k = g * GROUP; i < GROUP; i++, k++)
          gathered[i] = k < part.inputs ? x[part.order ? part.order[k] : k] : 0;
        from = gathered;
      }
      to[groups * GROUP_WIDTH + g] = Layout::prepare(from, ((Prepared*)to)[g]);
    }
  }

  template <int ROWS = TILE_ROWS>
  static INLINE void multiply_rows(const ChunkProduct& product, Int rows) {
    if constexpr (ROWS > 1)
      if (rows < ROWS) return multiply_rows<ROWS - 1>(product, rows);
    Layout::template multiply<ROWS>(product);
  }

  // Each chunk stays in the L1 cache while the tiles of a band pass it.
  static void multiply(const Part& part, const PanelProduct& p) {
    constexpr Int BAND = 24 * TILE_ROWS, NEAR_BYTES = 8 << 10;
    Int all_groups = ceil_div(part.inputs, GROUP), bands = ceil_div(p.rows, BAND);
    Int passes = ceil_div(p.rows, TILE_ROWS);
    Int step = ceil_div(part.panel_bytes, passes * all_groups * (GROUP / 4));
    const char* ahead = passes == 1 ? p.panel + NEAR_BYTES : p.next;
    for (Int top = 0, rows; top < p.rows; top += rows) {
      rows = ceil_div(p.rows - top, bands--);
      Int tiles = ceil_div(rows, TILE_ROWS), fewest = rows / tiles, taller = rows % tiles;
      Across sums[BAND];
      for_chunks(part, [&](Int at, Int first, Int groups) __attribute__((always_inline)) {
        Expanded factors;
        factors.read(part, p.panel + at, GROUP, groups);
        const char* codes = p.panel + at + part.codes_at;
        bool last = first + groups == all_groups;
        for (Int tile = 0, r = 0, count; tile < tiles; tile++, r += count) {
          count = fewest + (tile < taller);
          Rows x = p.x.from(top + r), out = p.out.from(top + r);
          if (first == 0) begin(p.bias, count, sums + r);
          if (last) prefetch_outputs(out, count);
          multiply_rows({x.from(0, first * GROUP_WIDTH), codes, factors, groups, part.table, ahead,
                         step, sums + r},
                        count);
          ahead += groups * (GROUP / 4) * step;
          Rows totals = x.from(0, all_groups * GROUP_WIDTH + first);
          if (Expanded::has_bases(part)) add_bases(totals, count, factors, groups, sums + r);
          if (last) finish(sums + r, count, p.first, p.end, out);
        }
      });
    }
  }
};

// As `Layout` in codings.py.
struct Description {
  Routines routines;
  void (*pack)(const Part&, const Piece&);
  Int bits, group, zero, group_width;
};

template <class Layout, class Of = RoutinesOf<Layout>>
constexpr Description describe() {
  return {{Of::prepare, Of::multiply, Of::read_row},
          Of::pack, Layout::BITS, Layout::GROUP, Layout::ZERO, Of::GROUP_WIDTH + 1};
}

EXPORT const Int chunk_inputs = CHUNK_INPUTS;
EXPORT const Int panel_width = TILE_WIDTH;
EXPORT const Description four_bits = describe<Integers<4, 32>>();
EXPORT const Description five_bits = describe<Integers<5, 32>>();
EXPORT const Description six_bits = describe<Integers<6, 16>>();
EXPORT const Description eight_bits = describe<Integers<8, 32>>();
EXPORT const Description table_of_32s = describe<Integers<4, 32, true>>();
EXPORT const Description table_of_16s = describe<Integers<4, 16, true>>();
EXPORT const Description float8 = describe<Float8>();
