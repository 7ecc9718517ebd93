// The kernels around the experts' matmuls: choosing experts, sorting the choices, and adding up the
// results. A pick is one token's choice of one expert, numbered token * chosen + rank.

constexpr float LOWEST = -3.4e38f;
constexpr u32 CLOSED = 0;

// Returns an integer that sorts as the value does, with NaN lowest. It is never CLOSED.
__device__ u32 merit_key(float value) {
  const u32 bits = __float_as_uint((value > LOWEST ? value : LOWEST) + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Whether `keys[index]` is among the `best` highest, where a lower index wins a tie.
__device__ bool among_best(const u32* keys, int count, int index, int best) {
  int ahead = 0;
  for (int i = 0; i < count; ++i)
    ahead += keys[i] > keys[index] || (keys[i] == keys[index] && i < index);
  return ahead < best;
}

// Chooses and weighs experts, with a block for each token and a thread for each expert.
extern "C" __global__ void __launch_bounds__(1024) route(
    const float* logits, long long logits_stride, const float* bias, const float* scales,
    int count, int chosen, int softmax, int normalise, float scale, int groups, int kept_groups,
    int* experts, float* weights) {
  await_inputs();
  __shared__ float merits[MAX_EXPERTS];
  __shared__ u32 keys[MAX_EXPERTS], group_keys[MAX_EXPERTS / 2];
  __shared__ int taken[MAX_EXPERTS];
  const int expert = threadIdx.x, size = count / groups;
  const bool real = expert < count;
  const float logit = real ? logits[blockIdx.x * logits_stride + expert] : LOWEST;

  float score = 1 / (1 + expf(-logit));
  if (softmax) {
    const u32 top = block_reduce(merit_key(logit), Max());
    score = real ? expf(logit - __uint_as_float(top >> 31 ? top & 0x7FFFFFFF : ~top)) : 0.0f;
    score /= block_reduce(score, Sum());
  }
  const float merit = (softmax ? logit : score) + (bias && real ? bias[expert] : 0.0f);

  bool open = real;
  if (kept_groups < groups) {
    merits[expert] = merit;
    __syncthreads();
    if (expert < groups) {
      float first = LOWEST, second = LOWEST;
      for (int i = expert * size; i < (expert + 1) * size; ++i) {
        second = fmaxf(second, fminf(first, merits[i]));
        first = fmaxf(first, merits[i]);
      }
      group_keys[expert] = merit_key(softmax ? first : first + second);
    }
    __syncthreads();
    open = real && among_best(group_keys, groups, expert / size, kept_groups);
  }
  keys[expert] = open ? merit_key(merit) : CLOSED;
  __syncthreads();
  const bool take = open && among_best(keys, count, expert, chosen);
  taken[expert] = take;
  __syncthreads();
  if (normalise) score /= block_reduce(take ? score : 0.0f, Sum()) + 1e-20f;
  if (!take) return;
  int pick = blockIdx.x * chosen;
  for (int i = 0; i < expert; ++i) pick += taken[i];
  experts[pick] = expert;
  weights[pick] = score * scale * (scales ? scales[expert] : 1.0f);
}

// Sorts the picks by expert, in one block with at least a thread for each expert. `order` gets the
// sorted picks, and `tiles` gets (expert, start, end) for each run of up to `tile_rows`, a power of
// two. Spare tiles are empty. The order within an expert is left to chance, but no row of a matmul
// depends on it.
extern "C" __global__ void __launch_bounds__(1024) sort_picks(
    const int* experts, int picks, int tile_rows, int tile_count,
    int* order, int* tiles) {
  await_inputs();
  __shared__ int counts[MAX_EXPERTS], next_position[MAX_EXPERTS];
  const int expert = threadIdx.x;
  counts[expert] = 0;
  for (int i = threadIdx.x; i < 3 * tile_count; i += blockDim.x) tiles[i] = 0;
  __syncthreads();
  for (int pick = threadIdx.x; pick < picks; pick += blockDim.x)
    atomicAdd(counts + experts[pick], 1);
  __syncthreads();
  if (counts[expert]) {
    int start = 0, tile = 0;
    for (int i = 0; i < expert; ++i) {
      start += counts[i];
      tile += (counts[i] + tile_rows - 1) >> (31 - __clz(tile_rows));
    }
    next_position[expert] = start;
    for (const int end = start + counts[expert]; start < end; start += tile_rows, ++tile) {
      tiles[3 * tile] = expert;
      tiles[3 * tile + 1] = start;
      tiles[3 * tile + 2] = min(end, start + tile_rows);
    }
  }
  __syncthreads();
  for (int pick = threadIdx.x; pick < picks; pick += blockDim.x)
    order[atomicAdd(next_position + experts[pick], 1)] = pick;
}

// Adds up each token's weighted expert outputs. blockIdx.x is the token, and blockIdx.y selects a
// part of its row.
extern "C" __global__ void __launch_bounds__(256) add_picks(
    const T* outputs, long long outputs_stride, const float* weights, int chosen,
    T* out, long long out_stride, int width) {
  await_inputs();
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  float sum = 0;
  for (int pick = blockIdx.x * chosen; pick < (blockIdx.x + 1) * chosen; ++pick)
    sum += weights[pick] * float(outputs[pick * outputs_stride + column]);
  out[blockIdx.x * out_stride + column] = T(sum);
}

extern "C" __global__ void __launch_bounds__(256) add_routed(
    T* shared, long long shared_stride, const T* gate, long long gate_stride,
    const T* routed, long long routed_stride, int width) {
  await_inputs();
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const float factor = gate ? 1 / (1 + expf(-float(gate[blockIdx.x * gate_stride]))) : 1.0f;
  shared += blockIdx.x * shared_stride + column;
  *shared = T(float(*shared) * factor + float(routed[blockIdx.x * routed_stride + column]));
}
