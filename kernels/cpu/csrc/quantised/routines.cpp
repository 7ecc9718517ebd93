// Packs, reads and multiplies a quantised part, for each layout of its codes.
#include "block_matmul.h"

// A factor as Python's `Codes` holds it, before packing.
struct GivenFactor {
  const char* values;
  Int spans, span;
};

// Whole panels of a part as Python's `Codes` holds them, and the memory to pack them into.
struct Piece {
  const uint8_t* codes;
  const uint8_t* stored;  // what to store for each code, or null for the code itself
  Int rows;
  char* panels;
  GivenFactor factors[4];
};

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

// The routines of one layout. Its prepared row of inputs is an array of `Layout::Prepared`.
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
      factors.read<GROUP>(part, panel + at);
      for (Int g = 0, k = first * GROUP; g < groups; g++) {
        float values[GROUP], step = ((float*)factors.scales[g])[column];
        float offset = Expanded::has_offsets(part) ? ((float*)factors.offsets[g])[column] : 0;
        const char* codes = panel + at + part.codes_at + g * Layout::GROUP_BYTES;
        Layout::unpack(codes, column, part.table, values);
        for (Int i = 0; i < GROUP && k < part.inputs; i++, k++)
          out[part.order ? part.order[k] : k] = (values[i] * step - offset) * scale;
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
      Layout::prepare(from, ((Prepared*)to)[g]);
    }
  }

  // Each chunk stays in the L1 cache while the tiles of a band pass it.
  static void multiply(const Part& part, const PanelMatmul& p) {
    constexpr Int BAND = 24 * TILE_ROWS, NEAR_BYTES = LIKE_ZEN3 ? 8192 : 4096;
    Int all_groups = ceil_div(part.inputs, GROUP), bands = ceil_div(p.rows, BAND);
    Int passes = ceil_div(p.rows, TILE_ROWS);
    Expanded factors;
    ChunkMatmul tile{{}, nullptr, &factors, Expanded::has_offsets(part), 0, part.table};
    tile.ahead = passes == 1 ? p.panel + NEAR_BYTES : p.next;
    tile.step = ceil_div(part.panel_bytes, passes * all_groups * (GROUP / 4));
    for (Int top = 0, rows; top < p.rows; top += rows) {
      rows = ceil_div(p.rows - top, bands--);
      Int tiles = ceil_div(rows, TILE_ROWS), fewest = rows / tiles, taller = rows % tiles;
      Across sums[BAND];
      for_chunks(part, [&](Int at, Int first, Int groups) __attribute__((always_inline)) {
        Layout::expand(part, p.panel + at, factors);
        tile.codes = p.panel + at + part.codes_at, tile.groups = groups;
        WordsAcross widened[Layout::WIDENS ? CHUNK_INPUTS / 4 : 1];
        if constexpr (Layout::WIDENS)
          if (tiles >= Layout::WIDEN_FROM_TILES)
            tile.codes = WholeBytes<Layout>::widen(tile, widened);
        bool last = first + groups == all_groups;
        for (Int index = 0, r = 0, count; index < tiles; index++, r += count) {
          count = fewest + (index < taller);
          Rows out = p.out.from(top + r);
          tile.x = p.x.from(top + r, first * GROUP_WIDTH), tile.sums = sums + r;
          if (first == 0) start_sums(p.bias, count, as_rows(tile.sums));
          if (last) prefetch_outputs(out, count);
          multiply_tile(tile, count, tile.codes == (const char*)widened);
          tile.ahead += groups * (GROUP / 4) * tile.step;
          if (last) store_sums(as_rows(tile.sums), count, p.first, p.end, out);
        }
      });
    }
  }

  static INLINE void multiply_tile(const ChunkMatmul& tile, Int rows, bool widened) {
    if constexpr (Layout::WIDENS)
      if (widened)
        return with_constant<TILE_ROWS, (TILE_ROWS + 1) / 2>(rows, [&](auto count) {
          multiply_groups<WholeBytes<Layout>, count>(tile);
        });
    with_constant(rows, [&](auto count) { Layout::template multiply<count>(tile); });
  }

  static void multiply_streams(const Part& part, const StreamsMatmul& p) {
    Expanded factors[MAX_STREAMS];
    Across sums[MAX_STREAMS];
    Int apart = p.panels_apart * part.panel_bytes;
    ChunkMatmul row{{}, nullptr, factors, Expanded::has_offsets(part), 0, part.table, sums};
    p.start(as_rows(sums));
    for_chunks(part, [&](Int at, Int first, Int groups) __attribute__((always_inline)) {
      for (Int s = 0; s < p.streams; s++) Layout::expand(part, p.panel + s * apart + at, factors[s]);
      row.x.data = p.x + first * GROUP_WIDTH;
      row.codes = p.panel + at + part.codes_at, row.groups = groups;
      Layout::multiply_streams(row, p.streams, apart);
    });
    p.finish(as_rows(sums));
  }
};

// What the library exports for each layout. `Layout` in codings.py mirrors it.
struct Description {
  Routines routines;
  void (*pack)(const Part&, const Piece&);
  Int bits, group, zero, wide, group_width;
};

// `Layout` multiplies what `Stored` packs.
template <class Layout, class Stored = Layout, class Of = RoutinesOf<Layout>>
constexpr Description describe() {
  return {{Of::prepare, Of::multiply, Of::multiply_streams, RoutinesOf<Stored>::read_row, 0},
          RoutinesOf<Stored>::pack,
          Layout::BITS, Layout::GROUP, Layout::ZERO, Layout::WIDE, Of::GROUP_WIDTH};
}

// Premultiplied codes need a dot product that takes unsigned bytes and sums them in 32 bits.
template <class Narrow, int OFFSETS>
constexpr Description describe_premultiplied() {
  constexpr bool POSSIBLE = !PAIRED_SUMS && WIDE_ZERO;
  return describe<std::conditional_t<POSSIBLE, Premultiplied<Narrow, OFFSETS>, Narrow>, Narrow>();
}

// Packs Q4_K as the file has it, and then rounds its factors.
inline void pack_four_bit_blocks(const Part& part, const Piece& piece) {
  using Of = RoutinesOf<ReadFourBits::Stored>;
  Of::pack(part, piece);
  for (Int panel = 0; panel < piece.rows / TILE_WIDTH; panel++)
    Of::for_chunks(part, [&](Int at, Int, Int) {
      ReadFourBits::round(part, piece.panels + panel * part.panel_bytes + at);
    });
}

inline void read_four_bit_blocks(const Part& part, const char* panel, Int column, float scale,
                                 float* out) {
  using Of = RoutinesOf<ReadFourBits::Stored>;
  Of::read_row(ReadFourBits::rounded(part), panel, column, scale, out);
}

template <class Reader, class Stored = typename Reader::Stored>
constexpr Description describe_blocks(
    decltype(Description::pack) pack = RoutinesOf<Stored>::pack,
    decltype(Routines::read_row) read_row = RoutinesOf<Stored>::read_row) {
  using Layout = Blocks<Reader>;
  using Of = RoutinesOf<Layout>;
  return {{Of::prepare, Layout::multiply, Layout::multiply_streams, read_row, Layout::BAND_TILES},
          pack, Stored::BITS, Layout::GROUP, Layout::ZERO, true, Of::GROUP_WIDTH};
}

EXPORT const Int chunk_inputs = CHUNK_INPUTS;
EXPORT const Int panel_width = TILE_WIDTH;
EXPORT const Description two_unsigned = describe<Integers<2, 16, UNSIGNED>>();
EXPORT const Description three_bits = describe<Integers<3, 16>>();
EXPORT const Description two_premultiplied = describe_premultiplied<Integers<2, 16, UNSIGNED>, 2>();
EXPORT const Description three_premultiplied = describe_premultiplied<Integers<3, 16>, 1>();
EXPORT const Description table_of_three_bits = describe<Integers<3, 16, TABLED>>();
EXPORT const Description four_bits = describe<Integers<4, 32>>();
EXPORT const Description four_unsigned = describe<Integers<4, 32, UNSIGNED>>();
EXPORT const Description five_bits = describe<Integers<5, 32>>();
EXPORT const Description six_bits = describe<Integers<6, 16>>();
EXPORT const Description eight_bits = describe<Integers<8, 32>>();
EXPORT const Description table_of_32s = describe<Integers<4, 32, TABLED>>();
EXPORT const Description table_of_16s = describe<Integers<4, 16, TABLED>>();
EXPORT const Description float8 = describe<Float8>();

// Blocks come with bfloat16 matmuls, so that one setting and one name cover both.
#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
EXPORT const Description four_bit_blocks =
    describe_blocks<ReadFourBits>(pack_four_bit_blocks, read_four_bit_blocks);
EXPORT const Description six_bit_blocks = describe_blocks<ReadSixBits>();
EXPORT const Description eight_bit_blocks = describe_blocks<ReadBytes>();
#endif
