// The library's entry points.
#include "operation.h"

EXPORT Pool* create_pool(int threads) { return new Pool(threads); }

EXPORT void destroy_pool(Pool* pool) { delete pool; }

// Runs a program that launcher.py encoded: for each launch, an Operation and then its arguments.
EXPORT void run_program(Pool* pool, const char* code, Int bytes) {
  std::lock_guard lock(pool->in_use);
  for (const char* end = code + bytes; code < end;) {
    auto operation = (const Operation*)code;
    operation->run(operation + 1, *pool);
    code += sizeof(Operation) + operation->argument_bytes;
  }
}
