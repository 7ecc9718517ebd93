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

  // A task is a run of tokens. It stores one head at a time, since a page's tokens share its lines.
  void run(Pool& pool) const {
    const Heads& heads = cache.heads;
    Int each = std::clamp<Int>(tokens / (2 * pool.threads()), 1, PAGE);
    Int values = each * (heads.queries + heads.kv) * heads.size;
    pool.run_rows(ceil_div(tokens, each), values, [&](Int run) {
      Int first = run * each, end = std::min(tokens, first + each);
      for (Int token = first; token < end; token++) norm_and_rotate(token);
      for (Int head = 0; slots && head < heads.kv; head++)
        for (Int token = first; token < end; token++) {
          float* key = qkv[token] + (heads.queries + head) * heads.size;
          float* value = key + (cache.latent ? heads.size - cache.latent : heads.kv * heads.size);
          if (slots[token] >= 0) store_kv(key, value, head, slots[token]);
        }
    });
  }

  void norm_and_rotate(Int token) const {
    const Heads& heads = cache.heads;
    Int rotated = heads.queries + heads.kv, all = rotated + (cache.latent ? 0 : heads.kv);
    for (Int head = 0; head < all; head++) {
      float* x = qkv[token] + head * heads.size;
      bool query = head < heads.queries;
      const float* norm = query ? query_norm : head < rotated ? key_norm : value_norm;
      if (norm) rms_norm_row(x, norm, heads.size, eps, x);
      if (head < rotated) rotate(x, rotary[positions[token]]);
      if (query && query_scales) scale(x, heads.size, query_scales[positions[token]]);
    }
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
    if constexpr (MAY_PAIR)
      if (cache.is_paired()) return store_paired(key, value, page, slot % PAGE);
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

  void store_paired(const float* key, const float* value, Cached* page, Int offset) const {
    Cached* keys = cache.keys(page)[0] + 2 * offset;
    Cached* values = cache.values(page)[offset / 2 * 2];
    for_vectors(cache.heads.size, [&] VECTOR_BODY {
      Cached narrowed[LANES];
      store(narrowed, load(key + at, lanes));
      UNROLL for (Int d = 0; d < lanes; d += 2)
        memcpy(keys + (at + d) * PAGE, narrowed + d, 2 * sizeof(Cached));
      // Another thread may be storing the other position of these pairs.
      store_in_pairs(values + 2 * at, offset % 2, load(value + at, lanes), lanes);
    });
  }
};

OPERATION(rotate_and_store, RotateAndStore);
