// The structs that a recurrent layer's convolution and scan share. kernels/recurrent.py has the
// rules.
#pragma once

#include "../core/operation.h"

struct Recurrence {
  Int delta, groups, heads, key_size, value_size, taps;
  Int channels, queries_at, keys_at, values_at, prepared_values;

  Int matrix_values() const { return heads * key_size * value_size; }
};

// One token of a sequence: either a draft that is replayed from the log, or a new token.
struct Token {
  float* prepared;  // its row of the log, if it is replayed
  Int token;        // or -1, if it is replayed
  float* save;      // the slot that gets the state after it, or null
};

struct RecurrentMetadata {
  Rows slots, log, prepared;
  const int32_t *starts, *sources, *saves, *logs, *replay_starts, *replays;
  Int num_seqs;

  Int replayed(Int seq) const { return replay_starts[seq + 1] - replay_starts[seq]; }
  Int length(Int seq) const { return replayed(seq) + starts[seq + 1] - starts[seq]; }
  float* slot(Int index) const { return index < 0 ? nullptr : slots[index]; }

  // Counts the sequences before the padding, which would otherwise be all of some thread's tasks.
  Int real_seqs() const {
    Int count = num_seqs;
    while (count && !length(count - 1)) count--;
    return count;
  }

  Token token_at(Int seq, Int index) const {
    Int replay = replay_starts[seq] + index, token = starts[seq] + index - replayed(seq);
    if (index < replayed(seq)) return {log[replays[replay]], -1, nullptr};
    return {prepared[token], token, slot(saves[token])};
  }
};
