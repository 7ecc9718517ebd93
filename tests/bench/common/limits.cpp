// Prints the machine's limits on N threads: bytes read from memory, and float32 operations, a second.
// Then, for each line of input, it prints the rate of one more pass over the memory.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "core/pool.h"

volatile float sink;

template <class Work>
double best_seconds(Pool& pool, int rounds, Work work) {
  double best = INF;
  for (int round = 0; round < rounds; round++) {
    auto start = std::chrono::steady_clock::now();
    pool.run(pool.threads(), work);
    std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

template <int STREAMS>
double read_rate(Pool& pool, const float* memory, Int floats) {
  Int each = floats / pool.threads() / STREAMS / 1024 * 1024 - 1040;  // streams start in different cache sets
  return 4. * each * STREAMS * pool.threads() / best_seconds(pool, 1, [&](Int self) {
    Floats sums[STREAMS] = {};
    const float* own = memory + self * STREAMS * each;
    for (Int at = 0; at < each; at += LANES)
      UNROLL for (int s = 0; s < STREAMS; s++) sums[s] += load(own + s * each + at);
    UNROLL for (Floats sum : sums) sink = sum_of(sum);
  });
}

double arithmetic_rate(Pool& pool) {
  constexpr Int CHAINS = 12, STEPS = 1 << 22;
  return 2. * LANES * CHAINS * STEPS * pool.threads() / best_seconds(pool, 12, [](Int) {
    Floats sums[CHAINS], factor = splat(sink);
    UNROLL for (Floats& sum : sums) sum = splat(sink);
    for (Int step = 0; step < STEPS; step++)
      UNROLL for (Floats& sum : sums) sum = fma(sum, factor, factor);
    UNROLL for (Floats sum : sums) sink = sum_of(sum);
  });
}

int main(int, char** arguments) {
  constexpr Int BYTES = 1 << 30;
  Pool pool(atoi(arguments[1]));
  auto memory = (float*)aligned_alloc(2 << 20, BYTES);
#ifdef MADV_HUGEPAGE
  madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
  std::fill_n(memory, BYTES / 4, 1.f);
  auto readers = {read_rate<1>, read_rate<2>, read_rate<4>, read_rate<8>};
  auto fastest = *readers.begin();
  double bandwidth = 0;
  for (int round = 0; round < 12; round++)
    for (auto reader : readers)
      if (double rate = reader(pool, memory, BYTES / 4); rate > bandwidth)
        bandwidth = rate, fastest = reader;
  sink = 0.5f;
  printf("%g %g\n", bandwidth, arithmetic_rate(pool));
  while (!fflush(stdout) && getchar() != EOF) printf("%g\n", fastest(pool, memory, BYTES / 4));
}
