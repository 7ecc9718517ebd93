// Causal attention over the paged KV cache, for prefill, decoding and verification alike.
//
// A *page* holds PAGE positions of one KV head, within one block of the cache (cache.h). Its
// elements have the type `Cached`. A *chunk* is the CHUNK positions that the online softmax takes
// in, or *absorbs*, at once (attention.h). A *batch* is one task: some of one sequence's queries
// for one KV head. A *latent* is the one vector that MLA caches for a token (latent.h).
#include "latent.h"

// The pages of one chunk. They are scattered, so the hardware cannot guess the next: each read in
// one chunk prefetches the same offset in the chunk that follows.
struct ChunkPages {
  Cached* pages[CHUNK / PAGE];
};

struct PagedKeys {
  ChunkPages now, next;
  Int size;  // the number of dimensions in a head

  // Reads dimension `d` of the keys from `position` on. A page's keys follow its `size * PAGE`
  // values, and are stored as [size][PAGE].
  template <int VECTORS>
  INLINE void read(Int d, size_t position, Floats (&row)[VECTORS]) const {
    UNROLL for (int v = 0; v < VECTORS; v++, position += LANES) {
      Int offset = (size + d) * PAGE + position % PAGE;
      row[v] = load(now.pages[position / PAGE] + offset);
      if (v * LANES % PAGE == 0) __builtin_prefetch(next.pages[position / PAGE] + offset);
    }
  }
};

struct PagedValues {
  ChunkPages now, next;
  Int size;

  // A row of values may end inside a vector. The rest of that vector still lies in the page.
  template <int VECTORS>
  INLINE void read(size_t position, Int d, Floats (&row)[VECTORS]) const {
    Int offset = position % PAGE * size + d;
    prefetch<VECTORS * LANES * sizeof(Cached)>(next.pages[position / PAGE] + offset);
    UNROLL for (int v = 0; v < VECTORS; v++)
      row[v] = load(now.pages[position / PAGE] + offset + v * LANES);
  }
};

// The keys and values of a paired cache. Each lane that they read holds two dimensions of a key, or
// one dimension of two values.
struct PairedKeys : PagedKeys {
  template <int VECTORS>
  INLINE void read(Int pair, size_t position, Floats (&row)[VECTORS]) const {
    Int offset = (size + 2 * pair) * PAGE;
    UNROLL for (int v = 0; v < VECTORS; v++) {
      row[v] = load_bits<Floats>(now.pages[position / PAGE + v] + offset);
      __builtin_prefetch(next.pages[position / PAGE + v] + offset);
    }
  }
};

struct PairedValues : PagedValues {
  template <int VECTORS>
  INLINE void read(size_t pair, Int d, Floats (&row)[VECTORS]) const {
    size_t page = 2 * pair / PAGE, offset = 2 * pair % PAGE * size + 2 * d;
    prefetch<VECTORS * sizeof(Floats)>(next.pages[page] + offset);
    UNROLL for (int v = 0; v < VECTORS; v++)
      row[v] = load_bits<Floats>(now.pages[page] + offset + 2 * v * LANES);
  }
};

template <>
constexpr bool IN_PAIRS<PairedKeys> = MAY_PAIR;
template <>
constexpr bool IN_PAIRS<PairedValues> = MAY_PAIR;
static_assert(!MAY_PAIR || LANES == PAGE, "a vector of paired keys is a page wide");

struct PagedAttention {
  Rows queries, out;
  Cache cache;
  // `PagedKV` in kernels/interface.py explains these four arrays.
  const int32_t *starts, *lengths, *table_starts, *tables;
  Int num_seqs, window;  // a window of 0 is unbounded
  double scale;
  const float* sinks;  // if not null, each query head adds its logit to the softmax's denominator
  const int32_t* lookahead;  // how many later positions each token sees; null if all are causal
  double soft_cap;           // 0 leaves the scores as they are
  Int first_position;        // `PagedKV.first`

  void run(Pool& pool) const {
    // The queries are cut into about three batches for each thread. With MLA it is one for each
    // thread, since every batch unpacks the latents anew.
    Int parts = (cache.latent ? 1 : 3) * pool.threads();
    auto batches = batch_queries(starts, num_seqs, cache.heads, parts);
    pool.run(batches.size(), [&](size_t task) {
      attend(batches[task], batches[std::min(task + 1, batches.size() - 1)]);
    });
  }

  Int first_seen(Int position) const {
    return std::max(window ? position + 1 - window : 0, std::min(first_position, position));
  }

  // Returns the position of a query's token. Queries are numbered by the sequence's new tokens, and
  // within a token by the `group()` query heads that share the batch's KV head.
  Int position_of(const QueryBatch& batch, Int query) const {
    Int seq = batch.sequence;
    return lengths[seq] - (starts[seq + 1] - starts[seq]) + query / cache.heads.group();
  }

  Int last_seen(const QueryBatch& batch, Int query) const {
    Int ahead = lookahead ? lookahead[starts[batch.sequence] + query / cache.heads.group()] : 0;
    return position_of(batch, query) + ahead;
  }

  // The first and last positions that any query of the batch sees.
  Int first_seen(const QueryBatch& batch) const {
    return first_seen(position_of(batch, batch.first));
  }
  Int last_seen(const QueryBatch& batch) const { return last_seen(batch, batch.end - 1); }

  // A page that the batch cannot see may not exist. The nearest that it can see stands in.
  ChunkPages chunk(const QueryBatch& batch, Int base) const {
    const int32_t* table = tables + table_starts[batch.sequence];
    Int first = first_seen(batch), last = last_seen(batch);
    ChunkPages chunk;
    for (Int i = 0; i < CHUNK / PAGE; i++) {
      Int position = std::clamp(base + i * PAGE, first, last);
      chunk.pages[i] =
          cache.page(table[position / cache.block_size], batch.head, position % cache.block_size);
    }
    return chunk;
  }

  void attend(const QueryBatch& batch, const QueryBatch& following) const {
    Int size = cache.heads.size, group = cache.heads.group();
    Int attention_floats = Attention::floats_needed(size);
    float* memory = scratch(attention_floats + LatentChunk::floats_needed(cache));
    Attention attention(size, cache.value_size(), scale, memory, soft_cap);
    for (Int query = batch.first; query < batch.end; query++) {
      Int token = starts[batch.sequence] + query / group, position = position_of(batch, query);
      Int head = batch.head * group + query % group;
      Int end = lookahead ? position + lookahead[token] + 1 : position + 1;
      attention.add_query(queries[token] + head * size, first_seen(position), end,
                          out[token] + head * cache.value_size(), sinks ? sinks[head] : -INF);
    }
    if (cache.is_paired()) attention.round_queries();
    // The loop absorbs the chunk `now`, which starts at position `base`, and prefetches `next`.
    // After this batch's last chunk, `next` is the first chunk of the following batch.
    Int base = first_seen(batch) / CHUNK * CHUNK, last = last_seen(batch);
    for (ChunkPages now = chunk(batch, base), next; base <= last; base += CHUNK, now = next) {
      next = base + CHUNK <= last ? chunk(batch, base + CHUNK)
                                  : chunk(following, first_seen(following) / CHUNK * CHUNK);
      if (cache.latent)
        absorb_latents(attention, base, last, now, next, {cache, memory + attention_floats});
      else
        absorb_pages(attention, base, now, next);
    }
    attention.finish();
  }

  INLINE void absorb_pages(Attention& attention, Int base, const ChunkPages& now,
                           const ChunkPages& next) const {
    Int size = cache.heads.size;
    if constexpr (MAY_PAIR)
      if (cache.is_paired())
        return attention.absorb(base, PairedKeys{now, next, size}, PairedValues{now, next, size});
    ChunkScales scales;  // only an int8 cache is SCALED, and other caches leave this unset
    for (Int i = 0; SCALED && i < CHUNK / PAGE; i++) {
      std::copy_n(cache.key_scales(now.pages[i]), PAGE, scales.keys + i * PAGE);
      std::copy_n(cache.value_scales(now.pages[i]), PAGE, scales.values + i * PAGE);
      prefetch<2 * PAGE * sizeof(float)>(cache.key_scales(next.pages[i]));
    }
    attention.absorb<SCALED>(base, PagedKeys{now, next, size}, PagedValues{now, next, size},
                             &scales);
  }

  static void absorb_latents(Attention& attention, Int base, Int last, const ChunkPages& now,
                             const ChunkPages& next, const LatentChunk& chunk) {
    for (Int i = 0; i < CHUNK / PAGE && base + i * PAGE <= last; i++)
      chunk.unpack(now.pages[i], i * PAGE, next.pages[i]);
    attention.absorb(base, chunk.keys(), chunk.values());
  }
};

OPERATION(paged_attention, PagedAttention);
