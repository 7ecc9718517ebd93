#include "attention.h"
#include "cache.h"

struct PagedAttention {
  Rows queries, out;
  Cache cache;
  const int32_t *starts, *lengths, *table_starts, *tables;
  Int spans, window;  // a window of 0 is unbounded
  double scale;

  void run(Pool& pool) const {
    auto batches = batch_queries(starts, spans, cache.heads);
    pool.run(batches.size(), [&](Int task) { attend(batches[task]); });
  }

  Int first_seen(Int position) const { return window ? std::max<Int>(0, position + 1 - window) : 0; }

  void attend(const QueryBatch& batch) const {
    Int span = batch.sequence, size = cache.heads.size, group = cache.heads.group();
    Int origin = lengths[span] - (starts[span + 1] - starts[span]);
    Attention attention(size, scale);
    for (Int query = batch.first; query < batch.end; query++) {
      Int token = starts[span] + query / group, position = origin + query / group;
      Int column = (batch.head * group + query % group) * size;
      attention.add_query(queries[token] + column, first_seen(position), position + 1, out[token] + column);
    }
    Int first = first_seen(origin + batch.first / group) / PAGE * PAGE;
    Int end = origin + (batch.end - 1) / group + 1;
    for (Int base = first / CHUNK * CHUNK; base < end; base += CHUNK) {
      for (Int at = std::max(first, base); at < std::min(end, base + CHUNK); at += PAGE)
        widen(page(batch, at), attention.keys.from(0, at - base), attention.values.from(at - base));
      attention.absorb(base);
    }
    attention.finish();
  }

  Cached* page(const QueryBatch& batch, Int position) const {
    Int block = tables[table_starts[batch.sequence] + position / cache.block_size];
    return cache.page(block, batch.head, position % cache.block_size);
  }

  // A row of values may end inside a vector. The rest of that vector still lies in the page.
  void widen(Cached* page, Rows keys, Rows values) const {
    Int size = cache.heads.size;
    auto stored_values = cache.values(page), stored_keys = cache.keys(page);
    for (Int offset = 0; offset < PAGE; offset++)
      for (Int at = 0; at < size; at += LANES)
        store(values[offset] + at, load(stored_values[offset] + at));
    for (Int d = 0; d < size; d++)
      UNROLL for (Int at = 0; at < PAGE; at += LANES) store(keys[d] + at, load(stored_keys[d] + at));
  }
};

OPERATION(paged_attention, PagedAttention);
