// What all kernels share: waiting for their inputs, and reductions over a block in one fixed order.
// A block is a whole number of warps.

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int WARP = 32;

// Waits until earlier kernels have ended, and then lets the next one start. A kernel that calls
// this is started early (see overlap.py), so only `prefetch` and `peek` may come before it.
__device__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Asks for the cache line at `address` to be brought into L2. It is only a hint.
__device__ void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Reads a value that an earlier kernel may still be writing, to guess what to prefetch. The read
// bypasses L1, so it leaves no stale copy there.
__device__ int peek(const int* address) { return *static_cast<const volatile int*>(address); }

struct Sum {
  template <class V>
  __device__ V operator()(V a, V b) const { return a + b; }
};

struct Max {
  template <class V>
  __device__ V operator()(V a, V b) const { return a > b ? a : b; }
};

// Reduces over each aligned team of `size` lanes, a power of two. The whole warp must call it.
template <class V, class Combine>
__device__ V team_reduce(V value, Combine combine, int size = WARP) {
  for (int distance = size / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  return value;
}

// Reduces over the block, and gives every thread the result. Zero must be neutral for `combine`.
template <class V, class Combine>
__device__ V block_reduce(V value, Combine combine) {
  __shared__ V of_warp[WARP];
  const int lane = threadIdx.x % WARP;
  value = team_reduce(value, combine);
  if (lane == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = lane < blockDim.x / WARP ? of_warp[lane] : V(0);
  __syncthreads();  // the next reduction writes `of_warp` again
  return team_reduce(value, combine);
}
