// What the two halves of a recurrent layer share. kernels/recurrent.py has the rules.
#pragma once

#include "operation.h"

struct Recurrence {
  Int delta, groups, heads, key_size, value_size, taps;
  Int channels, queries_at, keys_at, values_at, prepared_values;

  Int matrix_values() const { return heads * key_size * value_size; }
};

// One token of a span, replayed or fed.
struct Visit {
  float* prepared;  // its row of the log, if it is replayed
  Int token;        // or -1, if it is replayed
  float* save;      // the slot that gets the state after it, or null
};

struct Walk {
  Rows slots, log, prepared;
  const int32_t *starts, *sources, *saves, *logs, *replay_starts, *replays;
  Int spans;

  Int replayed(Int span) const { return replay_starts[span + 1] - replay_starts[span]; }
  Int length(Int span) const { return replayed(span) + starts[span + 1] - starts[span]; }
  float* slot(Int index) const { return index < 0 ? nullptr : slots[index]; }

  // Padding comes last, and would take all of some thread's share of the tasks.
  Int real_spans() const {
    Int count = spans;
    while (count && !length(count - 1)) count--;
    return count;
  }

  Visit visit(Int span, Int index) const {
    Int replay = replay_starts[span] + index, token = starts[span] + index - replayed(span);
    if (index < replayed(span)) return {log[replays[replay]], -1, nullptr};
    return {prepared[token], token, slot(saves[token])};
  }
};
