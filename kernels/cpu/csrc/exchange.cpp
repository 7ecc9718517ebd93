// The ranks of one machine exchange activations through memory that they share, in rounds. In a
// round each rank fills one of its two slots, posts the round's number, and reads the others' slots
// once they have posted too. So no rank is more than a round ahead, and none fills a slot that
// another is still reading.
#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif
#include <unistd.h>

#include <climits>

#include "core/operation.h"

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
        timespec timeout{0, 100'000'000};
        syscall(SYS_futex, &rounds, FUTEX_WAIT, round - 1, &timeout, 0, 0);
#else
        usleep(50);
#endif
        sleepers--;
      }
    }
  };

  char* memory;
  Int slot_floats, rank, ranks;
  Rows local, out;
  Int rows, width;
  Int adding;  // set for an all-reduce, in which every rank has whole rows and `out` is `local`

  void run(Pool& pool) const {
    Int widest = adding ? width : ceil_div(width, ranks);
    Int columns = std::min(widest, slot_floats), height = slot_floats / columns;
    for (Int column = 0; column < widest; column += columns)
      for (Int row = 0; row < rows; row += height)
        round(pool, row, std::min(height, rows - row), column, columns);
  }

  // Exchanges `height` rows of at most `columns`, counted from the start of each rank's shard.
  void round(Pool& pool, Int row, Int height, Int column, Int columns) const {
    uint32_t round = mailbox(rank).rounds + 1;
    auto count = [&](Int member) {
      return std::min(columns, end(member) - first(member) - column);
    };
    auto slot = [&](Int member) {
      return Rows{mailbox(member).slot(round, slot_floats), count(member)};
    };
    pool.run_rows(height, columns / 4, [&](Int r) {
      std::copy_n(local[row + r] + column, count(rank), slot(rank)[r]);
    });
    mailbox(rank).post(round);
    for (Int turn = 0; turn < ranks; turn++) {
      Int other = (rank + turn) % ranks;
      Rows to = out.from(row, first(other) + column);
      if (to.data == local.from(row, column).data && other == rank) continue;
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

  Mailbox& mailbox(Int member) const {
    return *(Mailbox*)(memory + member * (HEAD_BYTES + 2 * slot_floats * sizeof(float)));
  }
  Int first(Int member) const { return adding ? 0 : width * member / ranks; }
  Int end(Int member) const { return adding ? width : width * (member + 1) / ranks; }
};

OPERATION(exchange, Exchange);
