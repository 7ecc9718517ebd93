// A pick is one token's choice of one expert. Picks are sorted by expert, so that each chosen
// expert is read once, and are taken in waves whose activations stay in the cache. Waves follow the
// experts' ids, so a token's outputs are added in one order however they are cut.
#include "../layers/activations.h"
#include "../matmul/matrix.h"

struct MixExperts {
  Int tokens, chosen;
  const int32_t* experts;  // each pick's expert
  const float* weights;
  Int count;  // of experts
  Rows x;
  const Matrix* up;
  Activation activation;
  double alpha, limit;  // of the clipped SwiGLU, which a limit above 0 asks for
  // Each pick's activations. They are the input if `up` is null, and the output if `down` is.
  Rows inner;
  Int size;
  const Matrix* down;
  Rows out;

  static constexpr Int RUN_ROWS = 24 * TILE_ROWS, WAVE_ROWS_PER_THREAD = 2 * RUN_ROWS;

  // A run of consecutive picks in the sorted order, all of one expert.
  struct Run {
    Int expert, start, end;
  };

  struct Sorted {
    std::vector<Run> runs;
    std::vector<int32_t> picks, positions;  // each is the other's inverse
  };

  struct Wave {
    const Run* runs;
    Int count, start, end;
  };

  void run(Pool& pool) const {
    Sorted sorted = sort();
    Int wave_rows = std::min(tokens * chosen, WAVE_ROWS_PER_THREAD * pool.threads()), widest = 0;
    Int outputs = 0;
    for (const Matrix* stack : {up, down}) {
      if (!stack) continue;
      outputs = std::max(outputs, stack->outputs);
      for (Run run : sorted.runs) widest = std::max(widest, stack[run.expert].prepared_width());
    }
    // Rows a power of two apart would compete for the same few cache lines.
    auto stride = [](Int width) { return round_up(width, 2 * LANES) + LANES; };
    Int left = stride(widest), right = stride(outputs);
    bool overwritten = up && out.data == x.data && wave_rows < tokens * chosen;
    float* memory = scratch(wave_rows * (left + right) + (overwritten ? tokens * up->inputs : 0));
    Rows inputs{memory, left}, results{inputs[wave_rows], right};
    Rows source = overwritten ? Rows{results[wave_rows], up->inputs} : x;
    if (overwritten)
      pool.run_rows(tokens, up->inputs, [&](Int t) { std::copy_n(x[t], up->inputs, source[t]); });

    for (const Run *next = sorted.runs.data(), *last = next + sorted.runs.size(); next < last;) {
      Wave wave{next, 0, next->start, 0};
      for (; next < last && next->end - wave.start <= wave_rows; wave.count++)
        wave.end = next++->end;
      const int32_t* picks = &sorted.picks[wave.start];
      if (up) {
        pool.run_rows(wave.end - wave.start, up->inputs / 2, [&](Int row) {
          up[experts[picks[row]]].prepare(source[picks[row] / chosen], inputs[row]);
        });
        multiply(pool, wave, up, inputs, results);
      }
      pool.run_rows(wave.end - wave.start, up ? up->outputs : size, [&](Int row) {
        if (up) activate(results[row]);
        const float* values = up ? results[row] : inner[picks[row]];
        if (down) down[experts[picks[row]]].prepare(values, inputs[row]);
        else std::copy_n(values, size, inner[picks[row]]);
      });
      if (!down) continue;
      multiply(pool, wave, down, inputs, results);
      pool.run_rows(tokens, down->outputs, [&](Int token) { add(token, sorted, wave, results); });
    }
  }

  Sorted sort() const {
    Int picks = tokens * chosen;
    Sorted sorted{{}, std::vector<int32_t>(picks), std::vector<int32_t>(picks)};
    std::vector<int32_t> next(count);
    for (Int pick = 0; pick < picks; pick++) next[experts[pick]]++;
    for (Int expert = 0, start = 0; expert < count; expert++) {
      Int end = start + next[expert];
      next[expert] = start;
      for (Int runs = ceil_div(end - start, RUN_ROWS); runs; runs--) {
        Int rows = std::min(end - start, round_up(ceil_div(end - start, runs), TILE_ROWS));
        sorted.runs.push_back({expert, start, start + rows});
        start += rows;
      }
    }
    for (Int pick = 0; pick < picks; pick++)
      sorted.picks[sorted.positions[pick] = next[experts[pick]]++] = pick;
    return sorted;
  }

  // A task is one bundle of panels for one run.
  static void multiply(Pool& pool, Wave wave, const Matrix* stack, Rows inputs, Rows results) {
    Int size = Matrix::bundle_size(wave.count * stack->panels(), pool.threads());
    Int bundles = ceil_div(stack->panels(), size), tasks = wave.count * bundles;
    pool.run(tasks, [&](Int task) {
      Run run = wave.runs[task / bundles];
      Int row = run.start - wave.start, next = std::min(task + 1, tasks - 1);
      stack[run.expert].multiply_bundle(inputs.from(row), run.end - run.start, task % bundles, size,
                                        results.from(row), stack[wave.runs[next / bundles].expert],
                                        next % bundles);
    });
  }

  // Applies the activation in place to one pick's output of `up`.
  void activate(float* row) const {
    if (!limit)
      return activate_row(activation, row, up->outputs > size ? row + size : 0, row, size);
    Floats bound = splat(limit);
    for_vectors(size, [&] VECTOR_BODY {
      Floats gates = min(bound, load(row + at, lanes));
      Floats ups = max(-bound, min(bound, load(row + size + at, lanes)));
      store(row + at, gate(gates, gates * float(alpha)) * (ups + 1.f), lanes);
    });
  }

  // Adds to a token's output the weighted results of those of its picks that lie in this wave.
  void add(Int token, const Sorted& sorted, Wave wave, Rows results) const {
    float* sums = out[token];
    for (Int rank = 0, pick = token * chosen; rank < chosen; rank++, pick++) {
      Int position = sorted.positions[pick];
      if (position < wave.start || position >= wave.end) continue;
      const float* result = results[position - wave.start];
      Floats weight = splat(weights[pick]);
      for_vectors(down->outputs, [&] VECTOR_BODY {
        Floats sum = rank ? load(sums + at, lanes) : Floats{};
        store(sums + at, fma(weight, load(result + at, lanes), sum), lanes);
      });
    }
  }
};

OPERATION(mix_experts, MixExperts);
