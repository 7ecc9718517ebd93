// One layer's cache is [blocks][kv heads][pages]. A page holds PAGE positions of one head: values
// as [PAGE][size], then keys as [size][PAGE], so that a vector of keys spans positions.
#pragma once

#include "operation.h"

constexpr Int PAGE = 16;

struct Cache {
  Cached* data;
  Int block_stride, block_size;
  Heads heads;

  Cached* page(Int block, Int head, Int offset) const {
    return data + block * block_stride + (head * block_size + offset / PAGE * PAGE) * 2 * heads.size;
  }

  RowsOf<Cached> values(Cached* page) const { return {page, heads.size}; }
  RowsOf<Cached> keys(Cached* page) const { return {page + PAGE * heads.size, PAGE}; }
};
