// Multiplies a few tokens by a weight in any layout of matmul/layouts.py.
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
// If GATED, a block has a second team of WARPS warps, which takes the second half of the weight.
//
// The launcher, few_rows.py, defines the constants of the format and of the tiling.

constexpr int PACKS = 4 / SHARES;  // of 8 inputs, which a lane loads of a run of `x`
constexpr int TOKENS = 8 * OCTETS / SHARES;  // in a block

// All that a lane loads for one step.
struct Step {
  Run runs[BANDS];
  Words<4> x[OCTETS][PACKS];
};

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

// out[pick] = x[pick / picks_per_row] @ its matrix.T + bias, written to `out` or to `wide_out`.
// If GATED, it is the `activation` of that product's first `outputs`, times the others.
// With EXPERTS, `order` and `tiles` are those of `sort_picks`; otherwise a pick is a row of `x`.
// Planes begin at multiples of 16 bytes, which their arguments count. `inputs` is a multiple of 8,
// and unless RAGGED, of STEP.
extern "C" __global__ void __launch_bounds__(THREADS) multiply(
    const T* x, long long x_stride, int count, int picks_per_row, const int* order,
    const int* tiles, const int* data, long long data_stride, int low, int high, int factor_0,
    int factor_1, int factor_2, int factor_3, int inputs, int outputs, int prefetched,
    int activation, const T* biases, long long biases_stride,
    T* out, long long out_stride, float* wide_out, long long wide_out_stride) {
  // The last dimension is padded against bank conflicts.
  __shared__ float of_warp[1 + GATED][WARPS][8 * OCTETS][16 * BANDS + 4];
  const int warp = threadIdx.x / WARP % WARPS, team = GATED ? threadIdx.x / WARP / WARPS : 0;
  const int quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
  const int first_output = blockIdx.y * 16 * BANDS;
  if (EXPERTS) await_inputs();
  const int matrix = EXPERTS ? tiles[3 * blockIdx.x] : 0;
  const int start = EXPERTS ? tiles[3 * blockIdx.x + 1] : blockIdx.x * TOKENS;
  const int tokens = EXPERTS ? tiles[3 * blockIdx.x + 2] - start : min(TOKENS, count - start);
  if (!tokens) return;
  const auto* bytes = reinterpret_cast<const Byte*>(data + matrix * data_stride);
  const int planes[] = {factor_0, factor_1, factor_2, factor_3};
  const u32 padded = RAGGED ? (inputs + STEP - 1) / STEP * STEP : inputs;
  u32 at = warp * STEP + member * PIECE;  // the input that the cursors are at
  // The weights do not depend on the kernel before this one, so they arrive while it runs.
  const int bands = min(BANDS, (outputs - first_output + 15) / 16);
  const int first_band = (first_output + team * outputs) / 16;
  if (prefetched) prefetch_bands(bytes, low, high, planes, first_band, bands, padded, prefetched);

  // Outputs and tokens beyond the last repeat an earlier one, and their sums are never stored.
  Cursor cursors[BANDS];
  EACH(band, BANDS) {
    const int top = 16 * (first_band + min(band, bands - 1)), row = top + 2 * quad;
    EACH(i, 2) {
      const u32 below = TILED ? (8 * i + quad) * STEP : (2 * quad + i) * padded;
      const u64 eights = u64(top) * (padded / 8) + below / 8;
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
        of_warp[team][warp][column][16 * band + 2 * quad + i / 2] =
            sums[band][octet][share][i] * product<GROUP_SCALES, SCALES>(factors, i / 2);
    }
  }
  __syncthreads();
  _Pragma("unroll 1") for (int i = threadIdx.x; i < tokens * 16 * BANDS; i += THREADS) {
    const int token = i / (16 * BANDS), row = i % (16 * BANDS), output = first_output + row;
    if (output >= outputs) continue;
    const int pick = EXPERTS ? order[start + token] : start + token;
    float totals[1 + GATED];
    EACH(half, 1 + GATED) {
      totals[half] = biases ? float(biases[matrix * biases_stride + half * outputs + output]) : 0;
      EACH(share, SHARES) {
        float of_share = 0;
        EACH(each, WARPS) of_share += of_warp[half][each][token * SHARES + share][row];
        totals[half] += of_share;
      }
    }
    const float sum = GATED ? activated(totals[0], activation) * totals[GATED] : totals[0];
    if (out) out[pick * out_stride + output] = T(sum);
    else wide_out[pick * wide_out_stride + output] = sum;
  }
}
