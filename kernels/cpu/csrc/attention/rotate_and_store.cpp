// Norms and rotates each token's heads, then writes its keys and values to the paged KV cache.
#include "../layers/norm.h"
#include "cache.h"

EXPORT const Int page_tokens = PAGE;

struct RotateAndStore {
  Rows qkv;
  Int tokens;
  const int32_t *positions, *slots;
  Rows rotary;
  Int pairs, neighbours;
  const float *query_scales, *query_norm, *key_norm, *value_norm;
  double eps;
  Cache cache;

  void run(Pool& pool) const {
    const Heads& heads = cache.heads;
    Int rotated = heads.queries + heads.kv, all = rotated + (cache.latent ? 0 : heads.kv);
    pool.run_rows(tokens, all * heads.size, [&](Int token) {
      for (Int head = 0; head < all; head++) {
        float* x = qkv[token] + head * heads.size;
        bool query = head < heads.queries;
        const float* norm = query ? query_norm : head < rotated ? key_norm : value_norm;
        if (norm) rms_norm_row(x, norm, heads.size, eps, x);
        if (head < rotated) rotate(x, rotary[positions[token]]);
        if (query && query_scales) scale(x, heads.size, query_scales[positions[token]]);
      }
      if (!slots || slots[token] < 0) return;
      for (Int head = 0; head < heads.kv; head++) {
        float* key = qkv[token] + (heads.queries + head) * heads.size;
        store_kv(key, key + (cache.latent ? heads.size - cache.latent : heads.kv * heads.size),
                 head, slots[token]);
      }
    });
  }

  void rotate(float* x, const float* angles) const {
    if (neighbours) return rotate_neighbours(x, angles);
    for_vectors(pairs, [&] VECTOR_BODY {
      Floats cos = load(angles + at, lanes), sin = load(angles + pairs + at, lanes);
      Floats low = load(x + at, lanes), high = load(x + pairs + at, lanes);
      store(x + at, low * cos - high * sin, lanes);
      store(x + pairs + at, high * cos + low * sin, lanes);
    });
  }

  void rotate_neighbours(float* x, const float* angles) const {
    for (Int pair = 0; pair < pairs; pair++, x += 2) {
      float cos = angles[pair], sin = angles[pairs + pair], low = x[0], high = x[1];
      x[0] = low * cos - high * sin;
      x[1] = high * cos + low * sin;
    }
  }

  static void scale(float* x, Int size, float factor) {
    for_vectors(size, [&] VECTOR_BODY { store(x + at, load(x + at, lanes) * factor, lanes); });
  }

  // Stretches x to the range of a byte, and returns the scale that undoes it.
  static float stretch_to_int8(float* x, Int size) {
    Floats peaks = splat(1e-30f);
    for_vectors(size, [&] VECTOR_BODY {
      Floats values = load(x + at, lanes);
      peaks = max(max(values, -values), peaks);
    });
    float peak = max_of(peaks);
    scale(x, size, 127 / peak);
    return peak / 127;
  }

  void store_kv(float* key, float* value, Int head, Int slot) const {
    Cached* page = cache.page(slot / cache.block_size, head, slot % cache.block_size);
    if (SCALED) {
      cache.key_scales(page)[slot % PAGE] = stretch_to_int8(key, cache.heads.size - cache.latent);
      cache.value_scales(page)[slot % PAGE] = stretch_to_int8(value, cache.value_size());
    }
    auto keys = cache.keys(page).from(0, slot % PAGE);
    Cached* values = cache.values(page)[slot % PAGE];
    for_vectors(cache.heads.size, [&] VECTOR_BODY {
      if (!cache.latent) store(values + at, load(value + at, lanes), lanes);
      Cached narrowed[LANES];
      store(narrowed, load(key + at, lanes));
      for (Int lane = 0; lane < lanes; lane++) *keys[at + lane] = narrowed[lane];
    });
  }
};

OPERATION(rotate_and_store, RotateAndStore);
