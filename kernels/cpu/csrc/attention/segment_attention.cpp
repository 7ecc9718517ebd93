// An encoder's attention, within packed segments and without a KV cache.
#include "attention.h"
#include "transpose.h"

struct DensePairs : Dense {};

template <>
constexpr bool IN_PAIRS<DensePairs> = USES_PAIRS;

// One head's keys and values for a chunk, laid out as `Attention` reads them.
class SegmentChunk {
 public:
  SegmentChunk(Int size, float* memory)
      : size_(size),
        keys_{memory, CHUNK},
        values_{keys_[stride(size)], stride(size)},
        staged_(values_.from(CHUNK)) {}

  static Int floats_needed(Int size) { return (2 * CHUNK + LANES) * stride(size); }

  bool is_paired() const { return USES_PAIRS && size_ % 2 == 0; }

  // Adds the first `count` rows of `keys` and `values` to `attention`, from position `base` on.
  void absorb(Attention& attention, Int base, Rows keys, Rows values, Int count) const {
    if constexpr (USES_PAIRS)
      if (is_paired()) {
        transpose_keys<BFloat16>(keys, count);
        pair_values(values, count);
        return attention.absorb(base, DensePairs{keys_}, DensePairs{values_});
      }
    transpose_keys<float>(keys, count);
    for (Int row = 0; row < count; row++) copy_row(values[row], values_[row]);
    attention.absorb(base, Dense{keys_}, Dense{values_});
  }

 private:
  static Int stride(Int size) { return round_up(size, LANES); }

  template <class Number>
  INLINE void copy_row(const float* from, Number* to) const {
    for_vectors(size_, [&] VECTOR_BODY { store(to + at, load(from + at, lanes)); });
  }

  // Positions past `count` get stale keys, whose scores no query sees.
  template <class Number>
  void transpose_keys(Rows keys, Int count) const {
    Int depth = size_ * sizeof(Number) / sizeof(float);
    for (Int first = 0; first < count; first += LANES) {
      for (Int row = 0; row < std::min(LANES, count - first); row++)
        copy_row(keys[first + row], (Number*)staged_[row]);
      for (Int d = 0; d < depth; d += LANES)
        transpose_square(staged_.from(0, d), keys_.from(d, first));
    }
  }

  void pair_values(Rows values, Int count) const {
    for (Int row = 0; row < count; row += 2)
      for_vectors(size_, [&] VECTOR_BODY {
        Floats even = load(values[row] + at, lanes);
        Floats odd = row + 1 < count ? load(values[row + 1] + at, lanes) : Floats{};
        store(values_[row / 2] + at, Floats(bfloat16_bits(even) | bfloat16_bits(odd) << 16));
      });
  }

  Int size_;
  Rows keys_, values_, staged_;
};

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
    float* memory = scratch(Attention::floats_needed(size) + SegmentChunk::floats_needed(size));
    Attention attention(size, size, scale, memory);
    SegmentChunk chunk(size, memory + Attention::floats_needed(size));
    for (Int query = batch.first; query < batch.end; query++) {
      Int index = query / group, head = batch.head * group + query % group;
      attention.add_query(qkv[start + index] + head * size, first_seen(index), end_seen(index),
                          out[start + index] + head * size, -INF,
                          bias.data ? bias[head] - index : nullptr);
    }
    if (chunk.is_paired()) attention.round_queries();
    Rows keys = qkv.from(start, (heads.queries + batch.head) * size);
    Rows values = keys.from(0, heads.kv * size);
    Int end = end_seen((batch.end - 1) / group);
    for (Int base = first_seen(batch.first / group) / CHUNK * CHUNK; base < end; base += CHUNK) {
      Int count = std::min(CHUNK, end - base);
      chunk.absorb(attention, base, keys.from(base), values.from(base), count);
    }
    attention.finish();
  }
};

OPERATION(segment_attention, SegmentAttention);
