// Writes to the paged cache. A block is [keys then values, kv heads, block size, head size].
// Latent heads have no values. A block of bytes ends with [2, kv heads, block size] float scales.

// Reads one head's values, normed if it has a norm, and scaled.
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

// Norms and rotates heads, and stores keys and values. A team of lanes handles one head of the
// token blockIdx.x. Without a cache, keys and values stay in `qkv`.
extern "C" __global__ void __launch_bounds__(256) rotate_and_store(
    T* qkv, long long qkv_stride, const int* positions,
    const float* rotary, long long rotary_stride, int pairs, int neighbours, const float* query_scales,
    const float* query_norm, const float* key_norm, const float* value_norm, float eps,
    T* cache, long long cache_stride, const int* slots, int block_size,
    int query_heads, int kv_heads, int stored_heads, int size, int team) {
  const int token = blockIdx.x, index = (blockIdx.y * blockDim.x + threadIdx.x) / team;
  const int first = threadIdx.x % team * LANES, step = team * LANES;
  if (index == 0 && first < pairs) {  // The layer's weights have pushed these out of L2.
    if (slots) prefetch(slots + token);
    const float* angles = rotary + peek(positions + token) * rotary_stride + first;
    prefetch(angles), prefetch(angles + pairs);
  }
  await_inputs();
  const int stored = index - query_heads;  // among the key heads and then the value heads
  const bool real = stored < stored_heads;
  T* target = qkv + token * qkv_stride + index * size;
  Head head{target, stored < 0 ? query_norm : stored < kv_heads ? key_norm : value_norm, 1, 1};

  if (query_norm) {
    float squares = 0;
    for (int column = first; real && head.norm && column < size; column += step)
      squares += sum_of_squares(load(head.data + column));
    // No lane may leave before this shuffle, which also orders these reads before the writes.
    head.factor = rsqrtf(team_reduce(squares, Sum(), team) / size + eps);
  }

  const int slot = slots ? slots[token] : 0, position = positions[token];
  if (!real || (stored >= 0 && slot < 0)) return;
  if (stored >= 0 && cache)
    target = cache + slot / block_size * cache_stride +
             (stored * block_size + slot % block_size) * size;
  if (stored < 0 && query_scales) head.scale = query_scales[position];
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

// Quantises keys and values into an int8 cache. A warp handles a key or a value of the token
// blockIdx.x, or one of a latent head's two parts.
extern "C" __global__ void __launch_bounds__(32) store_bytes(
    const T* kv, long long kv_stride, signed char* cache, long long cache_stride, const int* slots,
    int block_size, int kv_heads, int size, int latent) {
  await_inputs();
  const int slot = slots[blockIdx.x], part = blockIdx.y;
  if (slot < 0) return;
  const int head = latent ? part % kv_heads : part, offset = slot % block_size;
  const int first = latent && part >= kv_heads ? size - latent : 0;
  const int end = part < kv_heads ? size - latent : size;
  kv += blockIdx.x * kv_stride + head * size;
  cache += slot / block_size * cache_stride;

  float peak = 1e-30f;
  for (int column = first + threadIdx.x; column < end; column += WARP)
    peak = fmaxf(peak, fabsf(float(kv[column])));
  peak = team_reduce(peak, Max());
  for (int column = first + threadIdx.x; column < end; column += WARP) {
    const float stretched = fmaxf(float(kv[column]) * (127 / peak), -127.0f);  // never NaN
    cache[(head * block_size + offset) * size + column] = (signed char)rintf(stretched);
  }
  float* scales = reinterpret_cast<float*>(cache + (latent ? 1 : 2) * kv_heads * block_size * size);
  if (threadIdx.x == 0) scales[part * block_size + offset] = peak / 127;
}

// blockIdx.x is the pair and blockIdx.y the layer.
extern "C" __global__ void __launch_bounds__(1024) copy_blocks(
    T* cache, long long cache_stride, const int* pairs, int width) {
  await_inputs();
  cache += blockIdx.y * cache_stride;
  const long long source = pairs[2 * blockIdx.x], target = pairs[2 * blockIdx.x + 1];
  EACH_PACK(column, width) copy(cache + target * width + column, cache + source * width + column);
}
