// One row of scores, shared by a block. Nothing here sorts, and no float is summed atomically, so
// results repeat exactly.

#define NEVER __uint_as_float(0xFF800000)  // -inf

// NaN becomes -inf, and -0 becomes 0 so that equal scores have equal bits.
__device__ float cleaned(float x) { return x > NEVER ? fminf(x, MAX_SCORE) + 0.0f : NEVER; }

// Maps floats to integers in the same order, and back.
__device__ u32 ordinal(float score) {
  const u32 bits = __float_as_uint(score);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ float from_ordinal(u32 ordinal) {
  return __uint_as_float(ordinal >> 31 ? ordinal & 0x7FFFFFFF : ~ordinal);
}

// A token and its score, packed so that a higher score, and then a lower id, compares higher. Zero
// lies below every token.
using Rank = u64;

__device__ Rank rank_of(float score, int token) { return u64(ordinal(score)) << 32 | ~u32(token); }
__device__ float score_of(Rank rank) { return from_ordinal(rank >> 32); }
__device__ int token_of(Rank rank) { return ~u32(rank); }

struct Scores {
  const float* values;
  int size;

  __device__ float operator[](int token) const { return cleaned(values[token]); }

  // Calls visit(score, token) for the tokens that equal threadIdx.x modulo blockDim.x.
  template <class Visit>
  __device__ void each(Visit visit) const {
    constexpr int IN_FLIGHT = 8;  // one block reads the whole row, so it must overlap its loads
    const int step = blockDim.x;
    int token = threadIdx.x;
    for (; token + (IN_FLIGHT - 1) * step < size; token += IN_FLIGHT * step) {
      float loaded[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) loaded[i] = values[token + i * step];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) visit(cleaned(loaded[i]), token + i * step);
    }
    if (token >= size) return;
    float rest[IN_FLIGHT - 1];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT - 1; ++i) rest[i] = values[min(token + i * step, size - 1)];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT - 1; ++i)
      if (token + i * step < size) visit(cleaned(rest[i]), token + i * step);
  }

  __device__ Rank best_of_thread() const {
    Rank best = 0;
    each([&](float score, int token) { best = Max()(best, rank_of(score, token)); });
    return best;
  }

  __device__ int count_above(Rank rank) const {
    int count = 0;
    each([&](float score, int token) { count += rank_of(score, token) > rank; });
    return block_reduce(count, Sum());
  }

  // Radix selection: each pass fixes the next digit of the answer's ordinal. 0 < k <= size.
  __device__ float kth_highest(int k) const {
    constexpr int BITS = 11, DIGITS = 1 << BITS;
    __shared__ int counts[DIGITS];
    const auto count_from = [&](int least) {
      int count = 0;
      for (int digit = threadIdx.x; digit < DIGITS; digit += blockDim.x)
        if (digit >= least) count += counts[digit];
      return block_reduce(count, Sum());
    };

    u32 prefix = 0;
    for (int shift = 2 * BITS; shift >= 0; shift -= BITS) {
      for (int digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) counts[digit] = 0;
      __syncthreads();
      each([&](float score, int) {
        const u32 head = ordinal(score) >> shift;
        if (head >> BITS == prefix) atomicAdd(&counts[head % DIGITS], 1);
      });
      __syncthreads();
      int digit = 0;
      for (int bit = DIGITS / 2; bit > 0; bit /= 2)
        if (count_from(digit + bit) >= k) digit += bit;
      k -= count_from(digit + 1);
      prefix = prefix << BITS | digit;
    }
    return from_ordinal(prefix);
  }
};
