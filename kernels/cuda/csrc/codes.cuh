// Finds, loads and widens the weights of few_rows.cu, in the layout of matmul/layouts.py.
// In each step of 128 inputs, a lane takes a run of 32 from each of two neighbouring rows.

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

constexpr int STEP = 128;
constexpr int ROUND = WARPS * STEP;  // from one of a warp's steps to its next
// A lane's run comes in pieces of this many inputs, so that four lanes load 64 bytes in a row.
constexpr int PIECE = LOW_BITS > 4 ? 128 / LOW_BITS : 32;
constexpr int GAP = PIECE == 32 ? 16 : 64;  // from a run's first half to its second
constexpr bool TILED = KIND != PLAIN && KIND != E4M3;
constexpr int GROUPS = GROUP > GAP ? 1 : 2;  // in a run
constexpr u32 BOTH = 0x10001;  // Times this, a 16-bit pattern fills both halves of a pair.
constexpr u32 ONE = (HALF ? 0x3C00 : 0x3F80) * BOTH;
constexpr u32 SIGNS = 0x8000 * BOTH;
// The bits of 1024 or 128. An integer in its lowest bits is added to that number.
constexpr u32 BASE = (HALF ? 0x6400 : 0x4300) * BOTH;

using Byte = unsigned char;
using High = Words<HIGH_BITS ? HIGH_BITS : 1>;

// Where a lane is in each plane of a band.
struct Cursor {
  const Byte *low[2], *high[2], *factors[4];
};

// A lane's part of one step of a band, as it was loaded.
struct Run {
  Words<LOW_BITS> low[2];
  High high[2];
  Words<2> factors[GROUPS][4];  // the bits of both rows' values
};

// Where a pack of 8 inputs begins in its run.
__device__ int pack_start(int pack) { return 8 * pack / PIECE * 4 * PIECE + 8 * pack % PIECE; }

// The bytes from a row's first field to that of `input`.
__device__ u32 field_offset(u32 input, int bits) {
  return (TILED ? input / STEP * STEP * 16 + input % STEP : input) / 8 * bits;
}

template <int FACTOR>
struct Factor {
  static constexpr u32 SPAN = SPANS[FACTOR];
  static constexpr int BYTES = NUMBERS[FACTOR] == FLOAT32 ? 4 : NUMBERS[FACTOR] <= BFLOAT16 ? 2 : 1;
  // Whether a cursor moves through this factor by the same distance in each round. If not, it
  // stays at the start of the row.
  static constexpr bool MOVES = ROUND % SPAN == 0 && (SPAN & (SPAN - 1)) == 0;
  __device__ static u32 offset(u32 input) { return input / SPAN * (16 * BYTES); }
};

template <int FACTOR = 0>
__device__ void find_factors(Cursor& cursor, const Byte* data, const int* planes, int row,
                             u32 inputs) {
  if constexpr (FACTOR < FACTORS) {
    using F = Factor<FACTOR>;
    const u32 first = row / 16 * ((inputs + F::SPAN - 1) / F::SPAN) * 16 + row % 16;
    cursor.factors[FACTOR] = data + 16ll * planes[FACTOR] + u64(first) * F::BYTES;
    find_factors<FACTOR + 1>(cursor, data, planes, row, inputs);
  }
}

template <int FACTOR = 0>
__device__ void advance(Cursor& cursor, u32 inputs) {
  if constexpr (FACTOR < FACTORS) {
    if (Factor<FACTOR>::MOVES) cursor.factors[FACTOR] += Factor<FACTOR>::offset(inputs);
    advance<FACTOR + 1>(cursor, inputs);
  } else {
    EACH(row, 2) {
      cursor.low[row] += field_offset(inputs, LOW_BITS);
      cursor.high[row] += field_offset(inputs, HIGH_BITS);
    }
  }
}

// Loads the factors from FIRST to END, `ahead` inputs after a cursor that is at the input `at`.
template <int FIRST, int END>
__device__ void load_factors(Words<2>* bits, const Cursor& cursor, u32 at, u32 ahead) {
  if constexpr (FIRST < END) {
    using F = Factor<FIRST>;
    const Byte* from = cursor.factors[FIRST];
    if (F::SPAN != WHOLE_ROW) from += F::offset(F::MOVES ? ahead : at + ahead);
    if (F::BYTES == 4) bits[FIRST] = *reinterpret_cast<const Words<2>*>(from);
    else if (F::BYTES == 2) bits[FIRST].at[0] = *reinterpret_cast<const u32*>(from);
    else bits[FIRST].at[0] = *reinterpret_cast<const unsigned short*>(from);
    load_factors<FIRST + 1, END>(bits, cursor, at, ahead);
  }
}

__device__ Run load_run(const Cursor& cursor, u32 at, u32 ahead) {
  Run run;
  EACH(row, 2) {
    constexpr int WORDS = LOW_BITS < 4 ? LOW_BITS : 4;  // in one load
    EACH(piece, 32 / PIECE) {
      const Byte* from = cursor.low[row] + field_offset(ahead + 4 * PIECE * piece, LOW_BITS);
      const Words<WORDS> words = stream(reinterpret_cast<const Words<WORDS>*>(from));
      EACH(i, WORDS) run.low[row].at[piece * WORDS + i] = words.at[i];
    }
    const Byte* high = cursor.high[row] + field_offset(ahead, HIGH_BITS);
    if (HIGH_BITS) run.high[row] = *reinterpret_cast<const High*>(high);
  }
  EACH(group, GROUPS) {
    load_factors<0, GROUP_SCALES>(run.factors[group], cursor, at, ahead + group * GAP);
    load_factors<SCALES, FACTORS>(run.factors[group], cursor, at, ahead + group * GAP);
  }
  return run;
}

// Returns the product of the factors from FIRST to END for one of a lane's two rows.
template <int FIRST, int END>
__device__ float product(const Words<2>* bits, int row) {
  if constexpr (FIRST == END) {
    return 1;
  } else {
    constexpr int NUMBER = NUMBERS[FIRST];
    const u32 both = bits[FIRST].at[0], byte = both >> 8 * row & 255;
    float value;
    if (NUMBER == FLOAT32) value = __uint_as_float(bits[FIRST].at[row]);
    if (NUMBER == FLOAT16) value = from_float16(both >> 16 * row);
    if (NUMBER == BFLOAT16) value = __uint_as_float(both >> 16 * row << 16);
    if (NUMBER == INT8) value = __uint_as_float(byte ^ 0x4B000080) - 8388736;  // 2^23 + 128
    if (NUMBER == E4M3) value = from_float16((byte & 128) << 8 | (byte & 127) << 7) * 256;
    if (NUMBER == E8M0) value = __uint_as_float(byte ? byte << 23 : 1 << 22);
    return FIRST + 1 == END ? value : value * product<FIRST + 1, END>(bits, row);
  }
}

// Returns a word in whose halves the lowest BITS bits are the fields of a run's `pair`.
template <int BITS, int COUNT>
__device__ u32 fields(const Words<COUNT>& words, int pair) {
  constexpr int PAIRS = 16 / BITS;
  if (BITS == 8) return pick_bytes(words.at[pair / 2], 0, pair % 2 ? 0xB3A2 : 0x9180);
  return words.at[pair / PAIRS] >> pair % PAIRS * BITS;
}

// Returns what a pair of codes stands for, less CENTRE. An FP8 value comes out too small, by 2^8
// in float16 and by 2^120 in bfloat16.
__device__ u32 value_pair(const Run& run, int row, int pair) {
  constexpr u32 LOW_MASK = ((1 << LOW_BITS) - 1) * BOTH;
  constexpr u32 MASK = ((1 << (LOW_BITS + HIGH_BITS)) - 1) * BOTH;
  u32 codes = fields<LOW_BITS>(run.low[row], pair);
  if (KIND == PLAIN) return codes;
  if constexpr (HIGH_BITS > 0)
    codes = (codes & LOW_MASK) | (fields<HIGH_BITS>(run.high[row], pair) << LOW_BITS & ~LOW_MASK);
  if (KIND == E4M3) return codes << (HALF ? 7 : 4) & (HALF ? 0xBF80 : 0x87F0) * BOTH;
  if (KIND == E2M1) {
    const u32 tiny = masked_or(codes << 12, SIGNS, (codes & 7 * BOTH) << (HALF ? 9 : 6));
    return pair_fma(tiny, (HALF ? 0x7800 : 0x7F00) * BOTH, SIGNS);  // times 2^15 or 2^127
  }
  if (KIND == INTEGER) {
    constexpr float LESS = TABLE_0 - CENTRE - (HALF ? 1024.0f : 128.0f);
    return pair_fma(masked_or(codes, MASK, BASE), ONE, pair_of(LESS, LESS));
  }
  if (KIND == TABLE) {
    const u32 both = (codes & MASK) | (codes & MASK) >> 8;
    const u32 early = pick_bytes(TABLE_0, TABLE_1, both & 0x707);
    const u32 late = pick_bytes(TABLE_2, TABLE_3, both & 0x707);
    codes = LOW_BITS < 4 ? early : pick_bytes(early, late, masked_or(both >> 1, 0x404, 0x200));
  }
  // The seven lower bits of an int8 are added, and 128 is taken off if the eighth is set.
  const u32 minus = masked_or(codes, 0x80 * BOTH, SIGNS | BASE);
  return pair_fma(masked_or(codes, 0x7F * BOTH, BASE), ONE, minus);
}

// Asks for up to `most` bytes at the start of each of `rows` rows to be brought into L2.
__device__ void prefetch_rows(const Byte* first, int rows, u32 row_bytes, u32 most) {
  for (int row = threadIdx.x % WARP; row < rows; row += WARP)
    prefetch_bytes(first + u64(row) * row_bytes, min(row_bytes, most));
}

// Asks for the first `wanted` inputs of some whole bands. Each warp takes other planes.
template <int FACTOR = 0>
__device__ void prefetch_bands(const Byte* data, int low, int high, const int* planes, int band,
                               int bands, u32 inputs, u32 wanted) {
  const auto is_mine = [](int plane) { return threadIdx.x / WARP % WARPS == plane % WARPS; };
  if constexpr (FACTOR < FACTORS) {
    using F = Factor<FACTOR>;
    const u32 bytes = F::offset(inputs + F::SPAN - 1);
    if (is_mine(2 + FACTOR))
      prefetch_rows(data + 16ll * planes[FACTOR] + u64(band) * bytes, bands, bytes,
                    F::offset(wanted + F::SPAN - 1));
    prefetch_bands<FACTOR + 1>(data, low, high, planes, band, bands, inputs, wanted);
  } else {
    EACH(plane, HIGH_BITS ? 2 : 1) {
      const u32 bits = plane ? HIGH_BITS : LOW_BITS, bytes = field_offset(inputs, bits);
      const int rows = TILED ? 1 : 16;  // A tiled band is one range.
      const Byte* first = data + 16ll * (plane ? high : low) + u64(band) * rows * bytes;
      if (is_mine(plane)) prefetch_rows(first, bands * rows, bytes, field_offset(wanted, bits));
    }
  }
}
