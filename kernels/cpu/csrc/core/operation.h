// An operation is a struct of 8-byte arguments, which launcher.py fills, with a `run` method.
#pragma once

#include <type_traits>

#include "pool.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Operation {
  void (*run)(const void* arguments, Pool& pool);
  Int argument_bytes;
};

#define OPERATION(name, Arguments)                                                 \
  EXPORT const Operation name##_operation = {                                      \
      [](const void* bytes, Pool& pool) { ((const Arguments*)bytes)->run(pool); }, \
      sizeof(Arguments)}

using Weight = WEIGHT;

// A matrix whose rows are contiguous and `stride` elements apart.
template <class T>
struct RowsOf {
  T* data;
  Int stride;

  T* operator[](Int row) const { return data + row * stride; }
  RowsOf from(Int row, Int column = 0) const { return {data + row * stride + column, stride}; }
};

using Rows = RowsOf<float>;

// A tensor of [tokens][heads][size], with any stride between heads.
struct ByHead {
  Rows tokens;
  Int head_stride;

  Rows head(Int index) const { return tokens.from(0, index * head_stride); }
};

struct Heads {
  Int queries, kv, size;

  Int group() const { return queries / kv; }
};

// Returns the calling thread's aligned working memory, which is valid until its next call.
inline float* scratch(Int floats) {
  thread_local std::vector<Floats> memory;
  if (Int(memory.size()) * LANES < floats) memory.resize(ceil_div(floats, LANES));
  return (float*)memory.data();
}
