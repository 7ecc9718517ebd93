// Writes to the paged cache. A block is [keys then values, kv heads, block size, head size].

// One head's values, normed if it has a norm, and scaled.
struct Head {
  const T* data;
  const float* norm;
  float factor, scale;

  __device__ Floats operator[](int column) const {
    Floats values = load(data + column);
    if (norm) {
      Floats weights = load(norm + column);
      EACH_LANE(i) values[i] *= factor * weights[i];
    }
    EACH_LANE(i) values[i] *= scale;
    return values;
  }
};

__device__ void turn(float& low, float& high, float cosine, float sine) {
  const float turned = low * cosine - high * sine;
  high = high * cosine + low * sine;
  low = turned;
}

// A team of lanes handles one head of the token blockIdx.x.
extern "C" __global__ void __launch_bounds__(256) rotate_and_store(
    T* qkv, long long qkv_stride, const int* positions, const float* rotary, long long rotary_stride,
    int pairs, int neighbours, const float* query_scales,
    const float* query_norm, const float* key_norm, const float* value_norm, float eps,
    T* cache, long long cache_stride, const int* slots, int block_size,
    int query_heads, int kv_heads, int size, int team) {
  const int token = blockIdx.x, index = (blockIdx.y * blockDim.x + threadIdx.x) / team;
  const int first = threadIdx.x % team * LANES, step = team * LANES;
  const int stored = index - query_heads;  // among the key heads and then the value heads
  const bool real = stored < 2 * kv_heads;
  T* target = qkv + token * qkv_stride + index * size;
  Head head{target, stored < 0 ? query_norm : stored < kv_heads ? key_norm : value_norm, 1, 1};

  if (query_norm) {
    float squares = 0;
    for (int column = first; real && head.norm && column < size; column += step)
      squares += sum_of_squares(load(head.data + column));
    // No lane may leave before this shuffle, which also orders these reads before the writes.
    head.factor = rsqrtf(team_reduce(squares, Sum(), team) / size + eps);
  }

  const int slot = slots[token], position = positions[token];
  if (!real || (stored >= 0 && slot < 0)) return;
  if (stored >= 0)
    target = cache + slot / block_size * cache_stride +
             (stored * block_size + slot % block_size) * size;
  else if (query_scales)
    head.scale = query_scales[position];
  if (stored >= kv_heads) pairs = 0;

  for (int pair = first; pair < pairs; pair += step) {
    const float* angles = rotary + position * rotary_stride + pair;
    const int columns[2] = {neighbours ? 2 * pair : pair,
                            neighbours ? 2 * pair + LANES : pairs + pair};
    Floats x[2] = {head[columns[0]], head[columns[1]]};
    Floats cosines = load(angles), sines = load(angles + pairs);
    EACH_LANE(i) {
      const int even = 2 * i, odd = even + 1;
      if (neighbours)
        turn(x[even / LANES][even % LANES], x[odd / LANES][odd % LANES], cosines[i], sines[i]);
      else
        turn(x[0][i], x[1][i], cosines[i], sines[i]);
    }
    store(target + columns[0], x[0]);
    store(target + columns[1], x[1]);
  }
  for (int column = 2 * pairs + first; column < size; column += step)
    store(target + column, head[column]);
}

// blockIdx.x is the pair and blockIdx.y the layer.
extern "C" __global__ void __launch_bounds__(1024) copy_blocks(
    T* cache, long long cache_stride, const int* pairs, int width) {
  cache += blockIdx.y * cache_stride;
  const long long source = pairs[2 * blockIdx.x], target = pairs[2 * blockIdx.x + 1];
  EACH_PACK(column, width) copy(cache + target * width + column, cache + source * width + column);
}
