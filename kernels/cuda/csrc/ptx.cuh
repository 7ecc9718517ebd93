// The PTX instructions that C++ cannot name. Each has a plain twin, which a host compiler takes.
// A pair is two numbers of the 16-bit type T in one word. The launcher defines T, and HALF as 1 if
// that is float16.

template <int COUNT>
struct alignas(COUNT < 4 ? 4 * COUNT : 16) Words {
  u32 at[COUNT];
};

#ifdef __CUDA_ARCH__

// Rounds both numbers to T.
__device__ u32 pair_of(float low, float high) {
  u32 pair;
  if (HALF) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ float from_float16(u32 bits) {
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(static_cast<unsigned short>(bits)));
  return number;
}

// a * b + c in each half.
__device__ u32 pair_fma(u32 a, u32 b, u32 c) {
  if (HALF) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (bits & mask) | others. Given two constants, the compiler would take two instructions.
__device__ u32 masked_or(u32 bits, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// Picks four of the eight bytes, one by each nibble. A nibble's top bit asks for the byte's sign.
__device__ u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// Loads what is read only once, so it bypasses the L1 cache.
__device__ Words<4> stream(const Words<4>* from) {
  Words<4> words;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from));
  return words;
}

// Asks for a range to be brought into L2. Both ends are multiples of 16. It is only a hint.
__device__ void prefetch_bytes(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Stops the assembler from moving loads down to where they are used, which would save registers.
__device__ void keep_loads_above() { __syncwarp(); }

#define MMA(types)                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 "                                \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// A warp adds the product of a 16 x 16 and a 16 x 8 matrix to `sums`. Each four lanes, a quad,
// share the 16 inputs. Quad q holds the left rows q (pairs 0 and 2) and q + 8 (pairs 1 and 3), and
// the right column q. Its lane i has the sums of those rows with the columns 2i and 2i + 1.
__device__ void multiply_tiles(float (&sums)[4], const u32 (&left)[4], const u32* right) {
  if (HALF) MMA("f16.f16");
  else MMA("bf16.bf16");
}

#else

u32 pair_of(float low, float high) {
  return __builtin_bit_cast(unsigned short, T(low)) |
         u32(__builtin_bit_cast(unsigned short, T(high))) << 16;
}

float from_float16(u32 bits) {
  return float(__builtin_bit_cast(_Float16, static_cast<unsigned short>(bits)));
}

float half_of(u32 pair, int half) {
  return float(__builtin_bit_cast(T, static_cast<unsigned short>(pair >> 16 * half)));
}

u32 pair_fma(u32 a, u32 b, u32 c) {
  return pair_of(fmaf(half_of(a, 0), half_of(b, 0), half_of(c, 0)),
                 fmaf(half_of(a, 1), half_of(b, 1), half_of(c, 1)));
}

u32 masked_or(u32 bits, u32 mask, u32 others) { return (bits & mask) | others; }

u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  u32 picked = 0;
  for (int place = 0; place < 4; ++place, selectors >>= 4) {
    const u32 byte = (u64(high) << 32 | low) >> 8 * (selectors & 7) & 255;
    picked |= (selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
  }
  return picked;
}

Words<4> stream(const Words<4>* from) { return *from; }

// Reads both ends, so that the sanitisers check the range and its alignment.
void prefetch_bytes(const void* from, u32 bytes) {
  const auto* first = static_cast<const volatile Words<4>*>(from);
  const auto* last = reinterpret_cast<const volatile Words<4>*>(
      static_cast<const char*>(from) + bytes - 16);
  [[maybe_unused]] const u32 ends = first->at[0] | last->at[3];
}

void keep_loads_above() {}

void multiply_tiles(float (&sums)[4], const u32 (&left)[4], const u32* right) {
  const int lane = threadIdx.x % WARP;
  const auto from_lane = [&](int source, u32 first, u32 second) {
    return __shfl_xor_sync(0xFFFFFFFF, u64(second) << 32 | first, lane ^ source);
  };
  for (int holder = 0; holder < 4; ++holder) {
    u64 rows[2], columns[2];
    for (int i = 0; i < 2; ++i) {
      rows[i] = from_lane(lane / 4 * 4 + holder, left[i], left[i + 2]);
      columns[i] = from_lane((lane % 4 * 2 + i) * 4 + holder, right[0], right[1]);
    }
    for (int sum = 0; sum < 4; ++sum)
      for (int shift = 0; shift < 64; shift += 16)
        sums[sum] += half_of(rows[sum / 2] >> shift, 0) * half_of(columns[sum % 2] >> shift, 0);
  }
}

#endif

template <int COUNT>
__device__ Words<COUNT> stream(const Words<COUNT>* from) {
  return *from;
}
