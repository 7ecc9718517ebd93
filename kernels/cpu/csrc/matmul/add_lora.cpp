// Adds each token's LoRA adapter: `shrink` projects the input down to the adapter's rank, and
// `expand` projects it up and adds it to the output.
#include "tile.h"

struct AddLora {
  struct Side {
    const Weight* data;
    Int slot_stride, rank_stride;

    RowsOf<const Weight> of(Int slot) const { return {data + slot * slot_stride, rank_stride}; }
  };

  Rows x;
  Int tokens, inputs;
  Side down, up;
  const int32_t* ranks;
  const int32_t* slots;
  Rows out;
  Int outputs;

  static constexpr int TOKENS = REGISTERS / 8, WIDE = 4;
  // An adapter's rows are too short for the hardware's prefetching, so the loops do their own.
  static constexpr int AHEAD = 256;

  // Tokens are sorted by adapter, so that a few at a time share each weight that is loaded.
  void run(Pool& pool) const {
    std::vector<Int> order, cuts;
    for (Int token = 0; token < tokens; token++)
      if (slots[token] >= 0 && ranks[slots[token]])
        order.push_back(Int(slots[token]) << 32 | token);
    std::sort(order.begin(), order.end());
    for (Int i = 0; i < Int(order.size()); i++)
      if (!i || order[i] >> 32 != order[i - 1] >> 32 || i - cuts.back() == TOKENS)
        cuts.push_back(i);
    cuts.push_back(order.size());
    pool.run(cuts.size() - 1, [&](Int task) {
      const Int* batch = &order[cuts[task]];
      Int count = cuts[task + 1] - cuts[task];
      count == 1 ? apply<1>(batch, 1) : apply<TOKENS>(batch, count);
    });
  }

  template <int ROWS>
  void apply(const Int* batch, Int count) const {
    Int slot = batch[0] >> 32, rank = ranks[slot];
    const float* sources[ROWS];
    float* targets[ROWS];
    for (Int r = 0; r < ROWS; r++) {
      Int token = uint32_t(batch[std::min(r, count - 1)]);
      sources[r] = x[token];
      targets[r] = out[token];
    }
    Rows hidden{scratch(ROWS * round_up(rank, WIDE)), round_up(rank, WIDE)};
    for (Int first = 0; first < rank; first += WIDE) {
      for (Int j = first; j < std::min(rank, first + WIDE); j++)
        prefetch<AHEAD * sizeof(Weight)>(up.of(slot)[j]);
      shrink(sources, down.of(slot).from(first), rank - first, hidden.from(0, first));
    }
    Int column = 0;
    for (; column + WIDE * LANES <= outputs; column += WIDE * LANES)
      expand<WIDE>(hidden, up.of(slot), rank, targets, count, column, LANES);
    for (; column < outputs; column += LANES)
      expand<1>(hidden, up.of(slot), rank, targets, count, column, outputs - column);
  }

  template <int ROWS>
  INLINE void shrink(const float* (&sources)[ROWS], RowsOf<const Weight> w, Int left,
                     Rows hidden) const {
    Floats sums[ROWS][WIDE] = {};
    for_vectors(inputs, [&] VECTOR_BODY {
      UNROLL for (Int j = 0; j < WIDE; j++) {
        Floats weights = load(w[std::min(j, left - 1)] + at, lanes);
        if (left > WIDE) __builtin_prefetch(w[j + WIDE] + at);
        UNROLL for (int r = 0; r < ROWS; r++)
          sums[r][j] = fma(load(sources[r] + at, lanes), weights, sums[r][j]);
      }
    });
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int j = 0; j < WIDE; j++) hidden[r][j] = sum_of(sums[r][j]);
  }

  template <int VECTORS, int ROWS>
  static INLINE void expand(Rows hidden, RowsOf<const Weight> w, Int rank, float* (&targets)[ROWS],
                            Int count, Int column, Int lanes) {
    Floats sums[ROWS][VECTORS] = {};
    for (Int j = 0; j < rank; j++)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        Floats weights = load(w[j] + column + v * LANES, lanes);
        if (v % 2 == 0) __builtin_prefetch(w[j] + column + v * LANES + AHEAD);
        UNROLL for (int r = 0; r < ROWS; r++)
          sums[r][v] = fma(splat(hidden[r][j]), weights, sums[r][v]);
      }
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        float* target = targets[r] + column + v * LANES;
        if (r < count) store(target, load(target, lanes) + sums[r][v], lanes);
      }
  }
};

OPERATION(add_lora, AddLora);
