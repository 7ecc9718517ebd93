// Embeddings, norms and activations, which work within one token's row. blockIdx.x is the token.

extern "C" __global__ void __launch_bounds__(1024) embed(
    const int* tokens, const T* table, long long table_stride, float scale,
    T* out, long long out_stride, int width) {
  await_inputs();
  table += tokens[blockIdx.x] * table_stride;
  out += blockIdx.x * out_stride;
  EACH_PACK(column, width) {
    Floats values = load(table + column);
    EACH_LANE(i) values[i] *= scale;
    store(out + column, values);
  }
}

extern "C" __global__ void __launch_bounds__(1024) rms_norm(
    const T* x, long long x_stride, T* residual, long long residual_stride,
    const float* weight, float eps, T* out, long long out_stride, int width) {
  if (blockIdx.x == 0) EACH_PACK(column, width) prefetch(weight + column);
  await_inputs();
  x += blockIdx.x * x_stride;
  out += blockIdx.x * out_stride;
  if (residual) residual += blockIdx.x * residual_stride;

  // A thread's last pack, which is usually its only one, waits in registers with its weights.
  float squares = 0;
  Floats kept, kept_weights;
  EACH_PACK(column, width) {
    kept_weights = load(weight + column);
    kept = load_sum(x, residual, column);
    if (residual) store(residual + column, kept);
    squares += sum_of_squares(kept);
  }
  const float factor = rsqrtf(block_reduce(squares, Sum()) / width + eps);
  EACH_PACK(column, width) {
    Floats values, weights;
    if (column + blockDim.x * LANES < width) {
      values = load((residual ? residual : x) + column), weights = load(weight + column);
    } else {
      EACH_LANE(i) values[i] = float(T(kept[i])), weights[i] = kept_weights[i];
    }
    EACH_LANE(i) values[i] *= factor * weights[i];
    store(out + column, values);
  }
}

extern "C" __global__ void __launch_bounds__(1024) layer_norm(
    const T* x, long long x_stride, const T* residual, long long residual_stride,
    const float* weight, const float* bias, float eps, T* out, long long out_stride, int width) {
  await_inputs();
  x += blockIdx.x * x_stride;
  out += blockIdx.x * out_stride;
  if (residual) residual += blockIdx.x * residual_stride;

  float sum = 0, squares = 0;
  EACH_PACK(column, width) {
    Floats values = load_sum(x, residual, column);
    EACH_LANE(i) sum += values[i];
  }
  const float mean = block_reduce(sum, Sum()) / width;
  EACH_PACK(column, width) squares += sum_of_squares(load_sum(x, residual, column), mean);
  const float factor = rsqrtf(block_reduce(squares, Sum()) / width + eps);
  EACH_PACK(column, width) {
    Floats values = load_sum(x, residual, column);
    Floats weights = load(weight + column), biases = load(bias + column);
    EACH_LANE(i) values[i] = (values[i] - mean) * factor * weights[i] + biases[i];
    store(out + column, values);
  }
}

// blockIdx.y splits the row, which is long enough to busy several processors.
extern "C" __global__ void __launch_bounds__(256) activate(
    const T* x, long long x_stride, int kind, const T* up, long long up_stride,
    T* out, long long out_stride, int width) {
  await_inputs();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * LANES;
  if (column >= width) return;
  Floats values = load(x + blockIdx.x * x_stride + column), ups;
  if (up) ups = load(up + blockIdx.x * up_stride + column);
  EACH_LANE(i) values[i] = activated(values[i], kind) * (up ? ups[i] : 1.0f);
  store(out + blockIdx.x * out_stride + column, values);
}
