// Convolves each token of a recurrent layer, computes its decays and gains, and stores the last
// tokens' channels in each saved state.
#include <cmath>

#include "../layers/activations.h"
#include "recurrent.h"

struct Convolve {
  static constexpr Int STRIP = 512;  // channels in a task

  Recurrence shape;
  RecurrentMetadata meta;
  Rows channels, steps, strengths, filters;
  const float *bias, *step_bias, *rates;

  void run(Pool& pool) const {
    Int strips = ceil_div(shape.channels, STRIP);
    pool.run(meta.real_seqs() * (strips + 1), [&](Int task) {
      Int seq = task / (strips + 1), strip = task % (strips + 1);
      if (meta.length(seq)) strip < strips ? convolve(seq, strip * STRIP) : weigh(seq);
    });
  }

  void convolve(Int seq, Int first) const {
    Int width = std::min(STRIP, shape.channels - first), kept = shape.taps - 1;
    auto recent = [&](float* slot, Int i) {
      return slot + shape.matrix_values() + i * shape.channels + first;
    };
    // The last `taps` tokens, in a ring. It is a copy, since a save may overwrite the source.
    Rows ring{scratch(shape.taps * STRIP), STRIP};
    float* source = meta.slot(meta.sources[seq]);
    for (Int i = 0; i < kept; i++)
      source ? std::copy_n(recent(source, i), width, ring[i]) : std::fill_n(ring[i], width, 0.f);

    for (Int index = 0; index < meta.length(seq); index++) {
      auto [prepared, token, save] = meta.token_at(seq, index);
      const float* raw = (token < 0 ? prepared + shape.prepared_values : channels[token]) + first;
      std::copy_n(raw, width, ring[(index + kept) % shape.taps]);
      if (token >= 0) {
        filter(ring, index % shape.taps, first, width, channels[token + 1], prepared);
        if (meta.logs[token] >= 0) {
          float* row = meta.log[meta.logs[token]] + first;
          std::copy_n(prepared + first, width, row);
          std::copy_n(raw, width, row + shape.prepared_values);
        }
      }
      for (Int i = 0; save && i < kept; i++)
        std::copy_n(ring[(index + 1 + i) % shape.taps], width, recent(save, i));
    }
  }

  void filter(Rows ring, Int oldest, Int first, Int width, const float* next, float* out) const {
    const Rows weights = filters.from(0, first);
    const Int taps = shape.taps;
    for_vectors(width, [&] VECTOR_BODY {
      __builtin_prefetch(next + first + at);
      Floats sum = load(bias + first + at, lanes);
      for (Int tap = 0, row = oldest; tap < taps; tap++, row = row + 1 == taps ? 0 : row + 1)
        sum = fma(load(ring[row] + at, lanes), load(weights[tap] + at, lanes), sum);
      store(out + first + at, shape.heads ? silu(sum) : sum, lanes);
    });
  }

  // Appends each head's decay, and then each head's gain, to the sequence's prepared tokens.
  void weigh(Int seq) const {
    for (Int token = meta.starts[seq]; token < meta.starts[seq + 1]; token++) {
      float* factors = meta.prepared[token] + shape.channels;
      for (Int head = 0; head < shape.heads; head++) {
        float x = steps[token][head] + step_bias[head];
        float step = x > 20 ? x : log1pf(expf(x));
        factors[head] = exp(splat(step * rates[head]))[0];  // never subnormal, which is slow
        factors[shape.heads + head] = shape.delta ? 1 / (1 + expf(-strengths[token][head])) : step;
      }
      if (meta.logs[token] >= 0)
        std::copy_n(factors, 2 * shape.heads, meta.log[meta.logs[token]] + shape.channels);
    }
  }
};

OPERATION(convolve, Convolve);
