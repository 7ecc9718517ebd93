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

template <class T>
struct RowsOf {
  T* data;
  Int stride;

  T* operator[](Int row) const { return data + row * stride; }
  RowsOf from(Int row, Int column = 0) const { return {data + row * stride + column, stride}; }
};

using Rows = RowsOf<float>;

struct Heads {
  Int queries, kv, size;

  Int group() const { return queries / kv; }
};

// The calling thread's working memory, aligned, and valid until it asks again.
inline float* scratch(Int floats) {
  thread_local std::vector<Floats> memory;
  if (Int(memory.size()) * LANES < floats) memory.resize(ceil_div(floats, LANES));
  return (float*)memory.data();
}
