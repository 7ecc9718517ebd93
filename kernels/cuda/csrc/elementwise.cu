// Elementwise operations. A thread handles one pack. blockIdx.x is the token, and blockIdx.y
// selects a part of its row.

extern "C" __global__ void __launch_bounds__(128) add_scaled(
    const T* x, long long x_stride, float x_scale, const T* y, long long y_stride, float y_scale,
    T* out, long long out_stride, int width) {
  await_inputs();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * LANES;
  if (column >= width) return;
  Floats sums = load(x + blockIdx.x * x_stride + column), ys;
  if (y) ys = load(y + blockIdx.x * y_stride + column);
  EACH_LANE(i) sums[i] = sums[i] * x_scale + (y ? ys[i] * y_scale : 0.0f);
  store(out + blockIdx.x * out_stride + column, sums);
}

// One logit for each thread, since a vocabulary may be odd.
extern "C" __global__ void __launch_bounds__(128) soft_cap(
    float* logits, long long logits_stride, float cap, int width) {
  await_inputs();
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  logits += blockIdx.x * logits_stride;
  if (column < width) logits[column] = cap * tanhf(logits[column] / cap);
}

// Copies x to out, or with `gates` multiplies out by x's sigmoid. `x_step` and `out_step` are the
// strides between heads.
extern "C" __global__ void __launch_bounds__(128) map_heads(
    const T* x, long long x_stride, int x_step, T* out, long long out_stride, int out_step,
    int heads, int size, int gates) {
  await_inputs();
  const int column = (blockIdx.y * blockDim.x + threadIdx.x) * LANES, head = column / size;
  if (head >= heads) return;
  x += blockIdx.x * x_stride + head * x_step + column % size;
  out += blockIdx.x * out_stride + head * out_step + column % size;
  if (!gates) return copy(out, x);
  Floats values = load(out), logits = load(x);
  EACH_LANE(i) values[i] /= 1 + __expf(-logits[i]);
  store(out, values);
}
