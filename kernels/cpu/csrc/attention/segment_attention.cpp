// An encoder's attention, within packed segments and without a KV cache.
#include "attention.h"

struct SegmentAttention {
  Rows qkv, out;
  Heads heads;
  const int32_t* starts;
  Int segments;
  double scale;
  Int before, after;
  Rows bias;  // a row for each head, which points at the bias of distance 0

  void run(Pool& pool) const {
    auto batches = batch_queries(starts, segments, heads, 3 * pool.threads());
    pool.run(batches.size(), [&](Int task) { attend(batches[task]); });
  }

  void attend(const QueryBatch& batch) const {
    Int start = starts[batch.sequence], length = starts[batch.sequence + 1] - start;
    Int size = heads.size, group = heads.group();
    auto first_seen = [&](Int index) { return std::max<Int>(index - before, 0); };
    auto end_seen = [&](Int index) { return std::min(index + after + 1, length); };
    Int padded = round_up(size, LANES);
    Rows chunk_keys{scratch(2 * CHUNK * padded + Attention::floats_needed(size)), CHUNK};
    Rows chunk_values{chunk_keys[padded], padded};
    Attention attention(size, size, scale, chunk_values[CHUNK]);
    for (Int query = batch.first; query < batch.end; query++) {
      Int index = query / group, head = batch.head * group + query % group;
      attention.add_query(qkv[start + index] + head * size, first_seen(index), end_seen(index),
                          out[start + index] + head * size, -INF,
                          bias.data ? bias[head] - index : nullptr);
    }
    Rows keys = qkv.from(start, (heads.queries + batch.head) * size);
    Rows values = keys.from(0, heads.kv * size);
    Int end = end_seen((batch.end - 1) / group);
    for (Int base = first_seen(batch.first / group) / CHUNK * CHUNK; base < end; base += CHUNK) {
      for (Int offset = 0; offset < std::min(CHUNK, end - base); offset++) {
        for (Int d = 0; d < size; d++) chunk_keys[d][offset] = keys[base + offset][d];
        for_vectors(size, [&] VECTOR_BODY {
          store(chunk_values[offset] + at, load(values[base + offset] + at, lanes));
        });
      }
      attention.absorb(base, Dense{chunk_keys}, Dense{chunk_values});
    }
    attention.finish();
  }
};

OPERATION(segment_attention, SegmentAttention);
