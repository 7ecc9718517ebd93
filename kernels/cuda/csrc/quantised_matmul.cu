// Multiplies a few tokens by a quantised weight, in the layout of matmul/layouts.py.
//
// A block takes BANDS bands of 16 outputs, and its warps take turns at steps of 128 inputs, so even
// a small matrix fills the card in one launch. The codes go from memory to registers and on to the
// tensor cores. A sum does not care which input has which place in a tile, so a lane takes a run of
// 32 inputs from two neighbouring rows, and needs one scale for each.
//
// A tile has eight columns, an octet. With fewer tokens, each token has SHARES columns, which hold
// different parts of the step, so that a lane loads less of `x`. Each share has its own sums, of
// which only the columns of that share count.
//
// The launcher, few_rows.py, defines the constants of the format and of the tiling.

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

constexpr int STEP = 128;
constexpr int ROUND = WARPS * STEP;  // from one of a warp's steps to its next
// A run's second half begins this far after its first, so that four lanes load 64 bytes in a row.
constexpr int GAP = LOW_BITS == 8 ? 64 : 16;
constexpr int GROUPS = GROUP > GAP ? 1 : 2;  // in a run
constexpr int PACKS = 4 / SHARES;  // of 8 inputs, which a lane loads of a run of `x`
constexpr int TOKENS = 8 * OCTETS / SHARES;  // in a block
constexpr u32 PREFETCHED = 4096;  // inputs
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

// All that a lane loads for one step.
struct Step {
  Run runs[BANDS];
  Words<4> x[OCTETS][PACKS];
};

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
      cursor.low[row] += inputs / 8 * LOW_BITS;
      cursor.high[row] += inputs / 8 * HIGH_BITS;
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
    EACH(half, LOW_BITS / WORDS) {
      const Byte* from = cursor.low[row] + (ahead + half * GAP) / 8 * LOW_BITS;
      const Words<WORDS> words = stream(reinterpret_cast<const Words<WORDS>*>(from));
      EACH(i, WORDS) run.low[row].at[half * WORDS + i] = words.at[i];
    }
    if (HIGH_BITS)
      run.high[row] = *reinterpret_cast<const High*>(cursor.high[row] + ahead / 8 * HIGH_BITS);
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

// Adds a run's products to the sums of each octet.
__device__ void multiply_run(float (&sums)[OCTETS][SHARES][4], const Run& run,
                             const Words<4> (&x)[OCTETS][PACKS]) {
  EACH(group, GROUPS) {
    u32 scales[2], offsets[2];
    EACH(row, 2) {
      float scale = product<0, GROUP_SCALES>(run.factors[group], row);
      const float offset = CENTRE * scale - product<SCALES, FACTORS>(run.factors[group], row);
      if (KIND == E4M3) scale *= HALF ? 0x1p8f : 0x1p120f;  // overflows at a scale of 256
      scales[row] = pair_of(scale, scale);
      offsets[row] = FACTORS > SCALES ? pair_of(offset, offset) : SIGNS;
    }
    EACH(tile, 8 / GROUPS) {
      const int pair = 8 * group + 2 * tile, pack = pair / 4;
      u32 weights[4];
      EACH(i, 4) {
        weights[i] = value_pair(run, i % 2, pair + i / 2);
        if (GROUP_SCALES || KIND == E4M3)
          weights[i] = pair_fma(weights[i], scales[i % 2], offsets[i % 2]);
      }
      EACH(octet, OCTETS)
        multiply_tiles(sums[octet][pack / PACKS], weights, x[octet][pack % PACKS].at + pair % 4);
    }
  }
}

// Asks for up to `most` bytes at the start of each of `rows` rows to be brought into L2.
__device__ void prefetch_rows(const Byte* first, int rows, u32 row_bytes, u32 most) {
  for (int row = threadIdx.x % WARP; row < rows; row += WARP)
    prefetch_bytes(first + u64(row) * row_bytes, min(row_bytes, most));
}

// Asks for the first PREFETCHED inputs of some whole bands. Each warp takes other planes.
template <int FACTOR = 0>
__device__ void prefetch_bands(const Byte* data, int low, int high, const int* planes, int band,
                               int bands, u32 inputs) {
  const auto is_mine = [](int plane) { return threadIdx.x / WARP == plane % WARPS; };
  if constexpr (FACTOR < FACTORS) {
    using F = Factor<FACTOR>;
    const u32 bytes = F::offset(inputs + F::SPAN - 1);
    if (is_mine(2 + FACTOR))
      prefetch_rows(data + 16ll * planes[FACTOR] + u64(band) * bytes, bands, bytes,
                    F::offset(PREFETCHED + F::SPAN - 1));
    prefetch_bands<FACTOR + 1>(data, low, high, planes, band, bands, inputs);
  } else {
    EACH(plane, HIGH_BITS ? 2 : 1) {
      const u32 bits = plane ? HIGH_BITS : LOW_BITS, bytes = inputs / 8 * bits;
      if (is_mine(plane))
        prefetch_rows(data + 16ll * (plane ? high : low) + 16ull * band * bytes, 16 * bands, bytes,
                      PREFETCHED / 8 * bits);
    }
  }
}

// Where a pack of `x` begins in its run.
__device__ int pack_start(int pack) { return pack / 2 * GAP + pack % 2 * 8; }

// out[pick] = x[pick / picks_per_row] @ its matrix.T + bias, written to `out` or to `wide_out`.
// With EXPERTS, `order` and `tiles` are those of `sort_picks`; otherwise a pick is a row of `x`.
// Planes begin at multiples of 16 bytes, which their arguments count. `inputs` is a multiple of 8,
// and unless RAGGED, of STEP.
extern "C" __global__ void __launch_bounds__(THREADS) multiply(
    const T* x, long long x_stride, int count, int picks_per_row, const int* order,
    const int* tiles, const int* data, long long data_stride, int low, int high, int factor_0,
    int factor_1, int factor_2, int factor_3, int inputs, int outputs,
    const T* biases, long long biases_stride,
    T* out, long long out_stride, float* wide_out, long long wide_out_stride) {
  __shared__ float of_warp[WARPS][8 * OCTETS][16 * BANDS + 4];  // padded against bank conflicts
  const int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
  const int first_output = blockIdx.y * 16 * BANDS;
  if (EXPERTS) await_inputs();
  const int matrix = EXPERTS ? tiles[3 * blockIdx.x] : 0;
  const int start = EXPERTS ? tiles[3 * blockIdx.x + 1] : blockIdx.x * TOKENS;
  const int tokens = EXPERTS ? tiles[3 * blockIdx.x + 2] - start : min(TOKENS, count - start);
  if (!tokens) return;
  const auto* bytes = reinterpret_cast<const Byte*>(data + matrix * data_stride);
  const int planes[] = {factor_0, factor_1, factor_2, factor_3};
  const u32 padded = RAGGED ? (inputs + STEP - 1) / STEP * STEP : inputs;
  u32 at = warp * STEP + member * (LOW_BITS == 8 ? 16 : 32);  // the input that the cursors are at
  // The weights do not depend on the kernel before this one, so they arrive while it runs.
  const int bands = min(BANDS, (outputs - first_output + 15) / 16);
  if (PREFETCHED) prefetch_bands(bytes, low, high, planes, first_output / 16, bands, padded);

  // Outputs and tokens beyond the last repeat an earlier one, and their sums are never stored.
  Cursor cursors[BANDS];
  EACH(band, BANDS) {
    const int row = min(first_output + 16 * band, (outputs - 1) / 16 * 16) + 2 * quad;
    EACH(i, 2) {
      const u64 eights = u64(row + i) * (padded / 8);
      cursors[band].low[i] = bytes + 16ll * low + eights * LOW_BITS;
      cursors[band].high[i] = bytes + 16ll * high + eights * HIGH_BITS;
    }
    find_factors(cursors[band], bytes, planes, row, padded);
    advance(cursors[band], at);
  }
  const int first_pack = pack_start(quad % SHARES * PACKS);
  const T* x_cursors[OCTETS];
  EACH(octet, OCTETS) {
    const int index = start + min((8 * octet + quad) / SHARES, tokens - 1);
    const int row = EXPERTS ? order[index] / picks_per_row : index;
    x_cursors[octet] = x + row * x_stride + at + first_pack;
  }

  // A warp loads its next STAGES steps while it multiplies those before them.
  Step next[STAGES];
  const auto load = [&](int first_stage) {
    EACH(stage, STAGES) {
      const u32 ahead = (first_stage + stage) * ROUND;
      if (at + ahead >= padded) break;
      EACH(band, BANDS) next[stage].runs[band] = load_run(cursors[band], at, ahead);
      EACH(octet, OCTETS) EACH(pack, PACKS) {
        const u32 offset = ahead + pack_start(pack);
        const auto* from = reinterpret_cast<const Words<4>*>(x_cursors[octet] + offset);
        const bool inside = !RAGGED || at + first_pack + offset < inputs;
        next[stage].x[octet][pack] = inside ? *from : Words<4>{};
      }
    }
  };
  if (!EXPERTS) await_inputs();
  load(0);

  float sums[BANDS][OCTETS][SHARES][4] = {};
  _Pragma("unroll 1") for (; at < padded; at += STAGES * ROUND) {
    Step steps[STAGES];
    EACH(stage, STAGES) steps[stage] = next[stage];
    if (at + STAGES * ROUND < padded) {
      load(STAGES);
      keep_loads_above();
    }
    EACH(stage, STAGES) {
      if (at + stage * ROUND >= padded) break;
      EACH(band, BANDS) multiply_run(sums[band], steps[stage].runs[band], steps[stage].x);
    }
    EACH(band, BANDS) advance(cursors[band], STAGES * ROUND);
    EACH(octet, OCTETS) x_cursors[octet] += STAGES * ROUND;
  }

  EACH(band, BANDS) {
    Words<2> factors[4];
    load_factors<GROUP_SCALES, SCALES>(factors, cursors[band], 0, 0);
    EACH(octet, OCTETS) EACH(share, SHARES) EACH(i, 4) {
      const int column = 8 * octet + 2 * member + i % 2;
      if (column % SHARES == share)
        of_warp[warp][column][16 * band + 2 * quad + i / 2] =
            sums[band][octet][share][i] * product<GROUP_SCALES, SCALES>(factors, i / 2);
    }
  }
  __syncthreads();
  _Pragma("unroll 1") for (int i = threadIdx.x; i < tokens * 16 * BANDS; i += THREADS) {
    const int token = i / (16 * BANDS), row = i % (16 * BANDS), output = first_output + row;
    if (output >= outputs) continue;
    const int pick = EXPERTS ? order[start + token] : start + token;
    float sum = biases ? float(biases[matrix * biases_stride + output]) : 0.0f;
    EACH(share, SHARES) {
      float of_share = 0;
      EACH(each, WARPS) of_share += of_warp[each][token * SHARES + share][row];
      sum += of_share;
    }
    if (out) out[pick * out_stride + output] = T(sum);
    else wide_out[pick * wide_out_stride + output] = sum;
  }
}
