// The ranks of one machine exchange activations through memory that they share, in rounds. In a
// round each rank fills one of its two slots, counts up, and reads the others' once they have too.
// So no rank is more than a round ahead, and none fills a slot that another is still reading.
#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif
#include <unistd.h>

#include <climits>

#include "operation.h"

struct Exchange {
  static constexpr Int HEAD_BYTES = 4096;  // exchange.py knows this, and where `abandoned` lies

  struct Mailbox {
    std::atomic<uint32_t> abandoned, sleepers, rounds;

    float* slot(uint32_t round, Int floats) {
      return (float*)((char*)this + HEAD_BYTES) + round % 2 * floats;
    }

    void post(uint32_t round) {
      rounds = round;
#if defined(__linux__)
      if (sleepers) syscall(SYS_futex, &rounds, FUTEX_WAKE, INT_MAX, 0, 0, 0);
#endif
    }

    // Sleeps are short, since whoever abandons the exchange wakes nobody.
    void await(uint32_t round) {
      constexpr std::chrono::microseconds SPIN{300};
      auto ready = [&] { return rounds != round - 1 || abandoned; };
      auto deadline = std::chrono::steady_clock::now() + SPIN;
      while (!ready() && std::chrono::steady_clock::now() < deadline) Signal::relax();
      while (!ready()) {
        sleepers++;
#if defined(__linux__)
        timespec most{0, 100'000'000};
        syscall(SYS_futex, &rounds, FUTEX_WAIT, round - 1, &most, 0, 0);
#else
        usleep(50);
#endif
        sleepers--;
      }
    }
  };

  char* memory;
  Int slot_floats, rank, ranks;
  Rows own, out;
  Int rows, width;
  Int adding;  // every rank has whole rows, and `out` is `own`

  void run(Pool& pool) const {
    Int widest = adding ? width : ceil_div(width, ranks);
    Int columns = std::min(widest, slot_floats), height = slot_floats / columns;
    for (Int column = 0; column < widest; column += columns)
      for (Int row = 0; row < rows; row += height)
        round(pool, row, std::min(height, rows - row), column, columns);
  }

  // Exchanges `height` rows of at most `columns`, counted from the start of each rank's share.
  void round(Pool& pool, Int row, Int height, Int column, Int columns) const {
    uint32_t round = mailbox(rank).rounds + 1;
    auto count = [&](Int of) { return std::min(columns, end(of) - first(of) - column); };
    auto slot = [&](Int of) { return Rows{mailbox(of).slot(round, slot_floats), count(of)}; };
    pool.run_rows(height, columns / 4, [&](Int r) {
      std::copy_n(own[row + r] + column, count(rank), slot(rank)[r]);
    });
    mailbox(rank).post(round);
    for (Int turn = 0; turn < ranks; turn++) {
      Int other = (rank + turn) % ranks;
      Rows to = out.from(row, first(other) + column);
      if (to.data == own.from(row, column).data && other == rank) continue;
      mailbox(other).await(round);
      pool.run_rows(height, columns / 4, [&](Int r) {
        const float* from = slot(other)[r];
        if (!adding) return (void)std::copy_n(from, count(other), to[r]);
        for_vectors(count(other), [&] VECTOR_BODY {
          store(to[r] + at, load(to[r] + at, lanes) + load(from + at, lanes), lanes);
        });
      });
    }
  }

  Mailbox& mailbox(Int of) const {
    return *(Mailbox*)(memory + of * (HEAD_BYTES + 2 * slot_floats * sizeof(float)));
  }
  Int first(Int of) const { return adding ? 0 : width * of / ranks; }
  Int end(Int of) const { return adding ? width : width * (of + 1) / ranks; }
};

OPERATION(exchange, Exchange);
