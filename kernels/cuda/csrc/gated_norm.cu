// The gated RMSNorm that follows a recurrent layer. A block norms one run of `size` columns:
// blockIdx.x is the token, and blockIdx.y the run.

__device__ float gate_of(T x) { return __fdividef(float(x), 1 + __expf(-float(x))); }

extern "C" __global__ void __launch_bounds__(1024) gated_norm(
    T* x, long long x_stride, const T* gates, long long gates_stride,
    const float* weight, int size, float eps, int gate_first) {
  await_inputs();
  x += blockIdx.x * x_stride + blockIdx.y * size;
  gates += blockIdx.x * gates_stride + blockIdx.y * size;
  weight += blockIdx.y * size;

  float squares = 0;
  for (int at = threadIdx.x; at < size; at += blockDim.x) {
    const float value = float(x[at]) * (gate_first ? gate_of(gates[at]) : 1);
    squares += value * value;
  }
  const float factor = rsqrtf(block_reduce(squares, Sum()) / size + eps);
  for (int at = threadIdx.x; at < size; at += blockDim.x)
    x[at] = T(float(x[at]) * gate_of(gates[at]) * factor * weight[at]);
}
