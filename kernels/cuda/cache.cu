// Writes to the paged cache. A block is [keys then values, kv heads, block size, head size].

__device__ Floats load_normed(const T* head, const float* norm, float factor, int column) {
  Floats values = load(head + column);
  if (norm) {
    Floats weights = load(norm + column);
    EACH_LANE(i) values[i] *= factor * weights[i];
  }
  return values;
}

// A team of lanes handles one head of the token blockIdx.x.
extern "C" __global__ void __launch_bounds__(256) rotate_and_store(
    T* qkv, long long qkv_stride, const int* positions, const float* rotary, long long rotary_stride,
    const float* query_norm, const float* key_norm, float eps,
    T* cache, long long cache_stride, const int* slots, int block_size,
    int query_heads, int kv_heads, int size, int team) {
  const int token = blockIdx.x, index = (blockIdx.y * blockDim.x + threadIdx.x) / team;
  const int first = threadIdx.x % team * LANES, step = team * LANES, half = size / 2;
  const int stored = index - query_heads;  // among the key heads and then the value heads
  const bool rotates = stored < kv_heads;
  const float* norm = stored < 0 ? query_norm : key_norm;
  T* head = qkv + token * qkv_stride + index * size;

  float factor = 1;
  if (query_norm) {
    float squares = 0;
    for (int column = first; rotates && column < size; column += step)
      squares += sum_of_squares(load(head + column));
    // No lane may leave before this shuffle, which also orders these reads before the writes.
    factor = rsqrtf(team_reduce(squares, Sum(), team) / size + eps);
  }

  const int slot = slots[token];
  if (stored >= 2 * kv_heads || (stored >= 0 && slot < 0)) return;
  T* target = head;
  if (stored >= 0)
    target = cache + slot / block_size * cache_stride +
             (stored * block_size + slot % block_size) * size;

  if (!rotates) {
    for (int column = first; column < size; column += step) copy(target + column, head + column);
    return;
  }
  rotary += positions[token] * rotary_stride;
  for (int column = first; column < half; column += step) {
    Floats low = load_normed(head, norm, factor, column);
    Floats high = load_normed(head, norm, factor, half + column);
    Floats cosines = load(rotary + column), sines = load(rotary + half + column);
    EACH_LANE(i) {
      const float turned = low[i] * cosines[i] - high[i] * sines[i];
      high[i] = high[i] * cosines[i] + low[i] * sines[i];
      low[i] = turned;
    }
    store(target + column, low);
    store(target + half + column, high);
  }
}

// blockIdx.x is the pair and blockIdx.y the layer.
extern "C" __global__ void __launch_bounds__(1024) copy_blocks(
    T* cache, long long cache_stride, const int* pairs, int width) {
  cache += blockIdx.y * cache_stride;
  const long long source = pairs[2 * blockIdx.x], target = pairs[2 * blockIdx.x + 1];
  EACH_PACK(column, width) copy(cache + target * width + column, cache + source * width + column);
}
