// Latent attention (MLA) caches each latent once, in the keys' layout. Many query heads share it,
// so it pays to widen each chunk to floats, and to transpose it for the values.
#pragma once

#include "attention.h"
#include "cache.h"
#include "transpose.h"

class LatentChunk {
 public:
  LatentChunk(const Cache& cache, float* memory)
      : cache_(cache), keys_{memory, CHUNK}, values_{keys_[stride(cache)], stride(cache)} {}

  static Int floats_needed(const Cache& cache) { return 2 * CHUNK * stride(cache); }

  Dense keys() const { return {keys_}; }
  Dense values() const { return {values_}; }

  // Widens a page into the chunk at position `offset`, and prefetches the `next` page.
  void unpack(Cached* page, Int offset, const Cached* next) const {
    Int size = cache_.heads.size, key_only = size - cache_.latent;
    const float* scales[] = {cache_.key_scales(page), cache_.value_scales(page)};
    for (Int at = 0; at < PAGE; at += LANES) {
      Rows keys = keys_.from(0, offset + at);
      for (Int d = 0; d < size; d++) {
        Floats row = load(page + d * PAGE + at);
        if (SCALED) row *= load(scales[d >= key_only] + at);
        store(keys[d], row);
        __builtin_prefetch(next + d * PAGE);
      }
      for (Int d = 0; d < cache_.latent; d += LANES)
        transpose_square(keys.from(key_only + d), values_.from(offset + at, d));
    }
  }

 private:
  // The last square of a transposition may reach past the head.
  static Int stride(const Cache& cache) { return round_up(cache.heads.size, LANES) + LANES; }

  const Cache& cache_;
  Rows keys_, values_;
};
