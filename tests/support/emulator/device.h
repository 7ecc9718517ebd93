// What the kernels use of CUDA, for the host. scheduler.cpp runs a fiber for each thread.
#pragma once
#include <math.h>
#include <stddef.h>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)

struct Index { unsigned x, y; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Argument { size_t size; char* bytes; };

void barrier(const char* file, int line);
unsigned long long exchange(unsigned long long value, int distance);
[[noreturn]] void fail(const char* message);
void run_thread(int kernel, const Argument* arguments);  // generated for each program

template <class To, class From>
To bits_as(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <class Parameter>
Parameter take(const Argument*& next) {
  if (next->size != sizeof(Parameter)) fail("an argument's size is not its parameter's");
  return *reinterpret_cast<Parameter*>(next++->bytes);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), const Argument* next) {
  struct InOrder {  // braces, unlike a call, evaluate from left to right
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, take<Parameters>(next)...};
}

}  // namespace emulator

template <class V>
V __shfl_xor_sync(unsigned mask, V value, int distance) {
  using namespace emulator;
  if (~mask) fail("only whole warps can shuffle");
  return bits_as<V>(exchange(bits_as<unsigned long long>(value), distance));
}

template <class V>
V atomicAdd(V* target, V value) {
  const V old = *target;
  *target += value;
  return old;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
#define __expf expf
