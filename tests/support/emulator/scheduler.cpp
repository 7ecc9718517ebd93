// Serves launches from standard input (see process.py). Blocks, warps and lanes run in random
// orders, and each warp runs as far ahead of the others as barriers let it.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "device.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

using u64 = unsigned long long;
constexpr int WARP = 32, MAX_THREADS = 1024, MAX_ITEMS = 64, STACK_BYTES = 64 << 10;
constexpr int DONE = 0, SHUFFLING = -1;  // a positive state is the line of a barrier

struct Fiber { void* jump[5]; int state; bool started; };
struct Region { u64 address, size; bool mapped; char *allocation, *bytes; };

Fiber fibers[MAX_THREADS], scheduler;
u64 offered[WARP], delivered[WARP];
Region regions[MAX_ITEMS];
Argument arguments[MAX_ITEMS + 1];
int kernel, region_count;
const char* missing_file = getenv("MISSING_BARRIER_FILE");
const int missing_line = missing_file ? atoi(getenv("MISSING_BARRIER_LINE")) : 0;

// swapcontext would make a system call for each switch.
[[gnu::noinline]] void jump_to(Fiber& fiber) { __builtin_longjmp(fiber.jump, 1); }

[[gnu::noinline]] void pause(int state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!__builtin_setjmp(fiber.jump)) jump_to(scheduler);
}

void live() {
  for (;;) run_thread(kernel, arguments), pause(DONE);
}

[[gnu::noinline]] void start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = STACK_BYTES;
  context.uc_stack.ss_sp =
      mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&context, live, 0);
  fibers[threadIdx.x].started = true;
  setcontext(&context);
}

[[gnu::noinline]] int resume(unsigned thread) {
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler.jump))
    fibers[threadIdx.x].started ? jump_to(fibers[threadIdx.x]) : start();
  return fibers[threadIdx.x].state;
}

// Calls visit(i) for each i below count, in a random order.
template <class Visit>
void in_random_order(int count, Visit visit) {
  int order[count];
  for (int i = 0; i < count; ++i) {
    const int other = lrand48() % (i + 1);
    order[i] = order[other];
    order[other] = i;
  }
  for (int i : order) visit(i);
}

// Calls advance(i) in a random order. All must stop at the same place, which is returned.
template <class Advance>
int together(int count, Advance advance) {
  int common = SHUFFLING - 1;
  in_random_order(count, [&](int i) {
    const int state = advance(i);
    if (common >= SHUFFLING && state != common) fail("threads diverged at a barrier or shuffle");
    common = state;
  });
  return common;
}

int run_warp(int warp) {
  for (;;) {
    const int state = together(WARP, [&](int lane) { return resume(warp * WARP + lane); });
    if (state != SHUFFLING) return state;
    memcpy(delivered, offered, sizeof offered);
  }
}

char* read_into(char* bytes, u64 size) {
  if (fread(bytes, 1, size, stdin) != size) _exit(0);
  return bytes;
}

u64 read_number() {
  u64 number;
  read_into(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

// A region is an allocation of its own, as misaligned as the original, or a mapped file.
Region read_region() {
  Region region{read_number(), read_number()};
  if (const u64 length = read_number()) {
    char path[4096] = {};
    const int file = open(read_into(path, length), O_RDWR);
    const u64 offset = read_number();
    region.mapped = true;
    region.allocation = static_cast<char*>(
        mmap(nullptr, offset + region.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    region.bytes = region.allocation + offset;
    close(file);
  } else {
    region.allocation = static_cast<char*>(malloc(region.address % 16 + region.size));
    region.bytes = read_into(region.allocation + region.address % 16, region.size);
  }
  return region;
}

char* translated(u64 address) {
  for (int i = 0; i < region_count; ++i)
    if (address - regions[i].address < regions[i].size)
      return regions[i].bytes + (address - regions[i].address);
  return nullptr;  // as for an empty tensor
}

Argument read_argument() {
  const u64 holds_pointers = read_number(), size = read_number();
  char* bytes = read_into(static_cast<char*>(malloc(size)), size);
  for (u64 i = 0; holds_pointers && i < size / 8; ++i)
    reinterpret_cast<char**>(bytes)[i] = translated(reinterpret_cast<u64*>(bytes)[i]);
  return {size, bytes};
}

void serve_launch() {
  kernel = read_number();
  srand48(read_number());
  gridDim = {unsigned(read_number()), unsigned(read_number())};
  blockDim = {unsigned(read_number()), 1};
  region_count = read_number();
  for (int i = 0; i < region_count; ++i) regions[i] = read_region();
  const int argument_count = read_number();
  for (int i = 0; i < argument_count; ++i) arguments[i] = read_argument();
  arguments[argument_count] = {};

  in_random_order(gridDim.x * gridDim.y, [](int block) {
    blockIdx = {block % gridDim.x, block / gridDim.x};
    while (together(blockDim.x / WARP, run_warp) != DONE) {}
  });

  for (int i = 0; i < argument_count; ++i) free(arguments[i].bytes);
  for (Region* region = regions; region < regions + region_count; ++region) {
    if (region->mapped) {
      munmap(region->allocation, region->bytes + region->size - region->allocation);
    } else {
      fwrite(region->bytes, 1, region->size, stdout);
      free(region->allocation);
    }
  }
  fputc('.', stdout);
  fflush(stdout);
}

}  // namespace

void barrier(const char* file, int line) {
  if (line != missing_line || strcmp(file, missing_file)) pause(line);
}

u64 exchange(u64 value, int distance) {
  offered[threadIdx.x % WARP] = value;
  pause(SHUFFLING);
  return delivered[(threadIdx.x ^ distance) % WARP];
}

void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  _exit(1);
}

}  // namespace emulator

int main() {
  for (;;) emulator::serve_launch();
}
