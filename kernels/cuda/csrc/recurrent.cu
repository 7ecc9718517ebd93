// Recurrent layers, by the rules of kernels/recurrent.py. The launcher defines the layer's shape.
// Products use fmaf and __fmul_rn, so that every unrolled copy of a loop rounds alike.

struct RecurrentMetadata {
  const int* starts;
  const int* sources;
  const int* saves;
  const int* logs;
  const int* replay_starts;
  const int* replays;
};

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

constexpr int MATRIX_VALUES = HEADS * KEY_SIZE * VALUE_SIZE;

__device__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ float silu(float x) { return __fmul_rn(x, sigmoid(x)); }
__device__ float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Returns the sequence that holds a token. A padding token gives the last sequence.
__device__ int sequence_of(int token, const int* starts, int num_seqs) {
  int low = 0;
  for (int high = num_seqs; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (starts[middle] <= token) low = middle;
    else high = middle;
  }
  return low;
}

// A thread takes one column of the prepared rows through `span` tokens of a sequence. The column is
// a channel, a head's decay or a head's gain.
//
// One launch takes the first span of each sequence, blockIdx.y. A second, with `later`, takes all
// other spans: block y has the one that begins among the batch's tokens from y * span on. Only the
// first launch reads the source slots, which the second may overwrite.
extern "C" __global__ void __launch_bounds__(128) convolve(
    const T* channels, long long channels_stride, const T* steps, long long steps_stride,
    const T* strengths, long long strengths_stride, const float* filters, const float* bias,
    const float* step_bias, const float* rates, float* slots, long long slots_stride,
    float* log, long long log_stride, RecurrentMetadata meta,
    float* prepared, long long prepared_stride, T* out, long long out_stride,
    int num_seqs, int span, int later) {
  await_inputs();
  constexpr int AHEAD = 8;  // tokens whose loads are in flight together
  const int column = blockIdx.x * blockDim.x + threadIdx.x, token = later ? blockIdx.y * span : 0;
  const int seq = later ? sequence_of(token, meta.starts, num_seqs) : blockIdx.y;
  const int origin = meta.starts[seq], skipped = later ? (token - origin + span - 1) / span : 0;
  const int start = origin + skipped * span, end = min(meta.starts[seq + 1], start + span);
  const int replay_start = meta.replay_starts[seq];
  const int replay_end = later ? replay_start : meta.replay_starts[seq + 1];
  if (column >= CHANNELS + 2 * HEADS || start >= end || (later && !skipped)) return;

  const bool is_channel = column < CHANNELS, is_decay = !is_channel && column < CHANNELS + HEADS;
  const bool is_strength = DELTA && !is_channel && !is_decay;
  const int head = is_channel ? 0 : column - CHANNELS - (is_decay ? 0 : HEADS);
  const int source = meta.sources[seq];
  const T* input = is_channel ? channels + column : (is_strength ? strengths : steps) + head;
  const long long stride =
      is_channel ? channels_stride : is_strength ? strengths_stride : steps_stride;
  const float offset = is_channel ? bias[column] : step_bias[head], rate = is_decay ? rates[head] : 0;
  float* const recent = slots + MATRIX_VALUES + column;

  float window[TAPS] = {}, weights[TAPS] = {};  // oldest first; a state keeps all but window[0]
  EACH(tap, TAPS) if (is_channel) {
    weights[tap] = filters[tap * CHANNELS + column];
    if (tap && later) window[tap] = float(input[(start - TAPS + tap) * stride]);
    else if (tap && source >= 0) window[tap] = recent[source * slots_stride + (tap - 1) * CHANNELS];
  }
  auto advance = [&](float x, int save) {
    EACH(tap, TAPS - 1) window[tap] = window[tap + 1];
    window[TAPS - 1] = x;
    if (save < 0) return;
    EACH(tap, TAPS - 1) recent[save * slots_stride + tap * CHANNELS] = window[tap + 1];
  };

  for (int at = replay_start; is_channel && at < replay_end; ++at)
    advance(log[meta.replays[at] * log_stride + PREPARED_VALUES + column], -1);

  for (int first = start; first < end; first += AHEAD) {
    float inputs[AHEAD];
    int saves[AHEAD], rows[AHEAD];
    EACH(i, AHEAD) if (first + i < end) {
      inputs[i] = float(input[(first + i) * stride]);
      saves[i] = meta.saves[first + i], rows[i] = meta.logs[first + i];
    }
    EACH(i, AHEAD) if (first + i < end) {
      float result = offset;
      if (is_channel) {
        advance(inputs[i], saves[i]);
        EACH(tap, TAPS) result = fmaf(window[tap], weights[tap], result);
        if (HEADS) result = silu(result);
        if (rows[i] >= 0) log[rows[i] * log_stride + PREPARED_VALUES + column] = inputs[i];
      } else {
        result = is_strength ? sigmoid(inputs[i]) : softplus(inputs[i] + offset);
        if (is_decay) result = expf(__fmul_rn(result, rate));
      }
      if (HEADS) prepared[(first + i) * prepared_stride + column] = result;
      else out[(first + i) * out_stride + column] = T(result);  // no scan follows
      if (rows[i] >= 0) log[rows[i] * log_stride + column] = result;
    }
  }
}
