#include "cache.h"
#include "norm.h"

EXPORT const Int page_tokens = PAGE;

struct RotateAndStore {
  Rows qkv;
  Int tokens;
  const int32_t *positions, *slots;
  Rows rotary;
  const float *query_norm, *key_norm;
  double eps;
  Cache cache;

  void run(Pool& pool) const {
    const Heads& heads = cache.heads;
    pool.run_rows(tokens, (heads.queries + 2 * heads.kv) * heads.size, [&](Int token) {
      for (Int head = 0; head < heads.queries + heads.kv; head++) {
        float* x = qkv[token] + head * heads.size;
        const float* norm = head < heads.queries ? query_norm : key_norm;
        if (norm) rms_norm_row(x, norm, heads.size, eps, x);
        rotate(x, rotary[positions[token]]);
      }
      if (slots[token] < 0) return;
      for (Int head = 0; head < heads.kv; head++) {
        const float* key = qkv[token] + (heads.queries + head) * heads.size;
        keep(key, key + heads.kv * heads.size, head, slots[token]);
      }
    });
  }

  void rotate(float* x, const float* angles) const {
    Int half = cache.heads.size / 2;
    for_vectors(half, [&] VECTOR_BODY {
      Floats cos = load(angles + at, lanes), sin = load(angles + half + at, lanes);
      Floats low = load(x + at, lanes), high = load(x + half + at, lanes);
      store(x + at, low * cos - high * sin, lanes);
      store(x + half + at, high * cos + low * sin, lanes);
    });
  }

  void keep(const float* key, const float* value, Int head, Int slot) const {
    Cached* page = cache.page(slot / cache.block_size, head, slot % cache.block_size);
    auto keys = cache.keys(page).from(0, slot % PAGE);
    Cached* values = cache.values(page)[slot % PAGE];
    for_vectors(cache.heads.size, [&] VECTOR_BODY {
      store(values + at, load(value + at, lanes), lanes);
      Cached narrowed[LANES];
      store(narrowed, load(key + at, lanes));
      for (Int lane = 0; lane < lanes; lane++) *keys[at + lane] = narrowed[lane];
    });
  }
};

OPERATION(rotate_and_store, RotateAndStore);
