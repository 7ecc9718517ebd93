// Moves activations in packs of LANES elements: 16 bytes at once, or one element where the tensors
// are not aligned. Arithmetic is in float32. The launcher defines T and LANES.

template <class E>
struct alignas(sizeof(E) * LANES < 16 ? sizeof(E) * LANES : 16) Pack {
  E lanes[LANES];
  __device__ E& operator[](int lane) { return lanes[lane]; }
};

using Floats = Pack<float>;

#define EACH_LANE(lane) _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)

// The first column of each pack that this thread handles in a row that its block shares.
#define EACH_PACK(column, width) \
  for (int column = threadIdx.x * LANES; column < (width); column += blockDim.x * LANES)

template <class E>
__device__ Floats load(const E* from) {
  Pack<E> packed = *reinterpret_cast<const Pack<E>*>(from);
  Floats values;
  EACH_LANE(i) values[i] = float(packed[i]);
  return values;
}

__device__ void store(T* to, Floats values) {
  Pack<T> packed;
  EACH_LANE(i) packed[i] = T(values[i]);
  *reinterpret_cast<Pack<T>*>(to) = packed;
}

__device__ void copy(T* to, const T* from) {
  *reinterpret_cast<Pack<T>*>(to) = *reinterpret_cast<const Pack<T>*>(from);
}

__device__ Floats load_sum(const T* x, const T* optional, int column) {
  Floats values = load(x + column);
  if (optional) {
    Floats more = load(optional + column);
    EACH_LANE(i) values[i] += more[i];
  }
  return values;
}

__device__ float sum_of_squares(Floats values, float origin = 0) {
  float sum = 0;
  EACH_LANE(i) sum += (values[i] - origin) * (values[i] - origin);
  return sum;
}
