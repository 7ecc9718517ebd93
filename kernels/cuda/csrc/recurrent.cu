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

// A thread takes one column of the prepared rows through sequence blockIdx.y: a channel, a head's
// decay or a head's gain.
extern "C" __global__ void __launch_bounds__(128) convolve(
    const T* channels, long long channels_stride, const T* steps, long long steps_stride,
    const T* strengths, long long strengths_stride, const float* filters, const float* bias,
    const float* step_bias, const float* rates, float* slots, long long slots_stride,
    float* log, long long log_stride, RecurrentMetadata meta,
    float* prepared, long long prepared_stride) {
  constexpr int AHEAD = 8;  // tokens whose loads are in flight together
  const int seq = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  const int start = meta.starts[seq], end = meta.starts[seq + 1];
  const int replay_start = meta.replay_starts[seq], replay_end = meta.replay_starts[seq + 1];
  if (column >= CHANNELS + 2 * HEADS || start == end) return;

  const bool is_channel = column < CHANNELS, is_decay = !is_channel && column < CHANNELS + HEADS;
  const bool is_strength = DELTA && !is_channel && !is_decay;
  const int head = is_channel ? 0 : (column - CHANNELS) % HEADS, source = meta.sources[seq];
  const T* input = is_channel ? channels + column : (is_strength ? strengths : steps) + head;
  const long long stride =
      is_channel ? channels_stride : is_strength ? strengths_stride : steps_stride;
  const float offset = is_channel ? bias[column] : step_bias[head], rate = rates[head];
  float* const recent = slots + MATRIX_VALUES + column;

  float window[TAPS] = {}, weights[TAPS] = {};  // oldest first; a state keeps all but window[0]
  EACH(tap, TAPS) if (is_channel) {
    weights[tap] = filters[tap * CHANNELS + column];
    if (tap && source >= 0) window[tap] = recent[source * slots_stride + (tap - 1) * CHANNELS];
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
        result = silu(result);
        if (rows[i] >= 0) log[rows[i] * log_stride + PREPARED_VALUES + column] = inputs[i];
      } else {
        result = is_strength ? sigmoid(inputs[i]) : softplus(inputs[i] + offset);
        if (is_decay) result = expf(__fmul_rn(result, rate));
      }
      prepared[(first + i) * prepared_stride + column] = result;
      if (rows[i] >= 0) log[rows[i] * log_stride + column] = result;
    }
  }
}

// A head's matrix is kept as [value size][key size]. A team of threads holds one of its columns in
// registers for a whole sequence. Each thread holds every TEAM-th pack of keys.
constexpr int PACKS = (KEY_SIZE + TEAM * LANES - 1) / (TEAM * LANES);

__device__ float team_dot(Floats* a, Floats* b) {
  Floats sums = {};
  EACH(p, PACKS) EACH_LANE(i) sums[i] = fmaf(a[p][i], b[p][i], sums[i]);
  EACH(i, LANES - 1) sums[0] += sums[i + 1];
  return team_reduce(sums[0], Sum(), TEAM);
}

__device__ void load_slice(const float* from, int member, Floats* packs) {
  EACH(p, PACKS) {
    const int at = (p * TEAM + member) * LANES;
    packs[p] = from && at < KEY_SIZE ? load(from + at) : Floats{};
  }
}

__device__ void store_slice(float* to, int member, Floats* packs) {
  EACH(p, PACKS) {
    const int at = (p * TEAM + member) * LANES;
    if (at < KEY_SIZE) *reinterpret_cast<Floats*>(to + at) = packs[p];
  }
}

// Copies a query or a key from a prepared row to shared memory, normalising it for the delta rule.
// The whole warp must call it.
__device__ void stage(const float* from, int member, float scale, float* to) {
  Floats packs[PACKS];
  load_slice(from, member, packs);
  if (DELTA) {
    scale = __fmul_rn(scale, rsqrtf(team_dot(packs, packs) + LENGTH_EPS));
    EACH(p, PACKS) EACH_LANE(i) packs[p][i] = __fmul_rn(packs[p][i], scale);
  }
  store_slice(to, member, packs);
}

// A block takes TEAMS columns of one head through sequence blockIdx.y. Each team fetches one of the
// next TEAMS tokens, and then all teams go through those tokens.
extern "C" __global__ void __launch_bounds__(128) scan(
    const float* prepared, long long prepared_stride, const float* skips,
    float* slots, long long slots_stride, const float* log, long long log_stride,
    RecurrentMetadata meta, T* out, long long out_stride) {
  struct alignas(16) Token {
    float key[KEY_SIZE], query[KEY_SIZE], values[TEAMS], decay, gain;
    int save;
  };
  __shared__ Token tokens[TEAMS];
  constexpr int BLOCKS = (VALUE_SIZE + TEAMS - 1) / TEAMS;
  const int seq = blockIdx.y, head = blockIdx.x / BLOCKS, first = blockIdx.x % BLOCKS * TEAMS;
  const int team = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
  const int replay_start = meta.replay_starts[seq];
  const int replayed = meta.replay_starts[seq + 1] - replay_start;
  const int origin = meta.starts[seq] - replayed, length = meta.starts[seq + 1] - origin;
  if (!length) return;

  const bool real = first + team < VALUE_SIZE;
  const int column = head * VALUE_SIZE + first + team, source = meta.sources[seq];
  const int group_at = head / (HEADS / GROUPS) * KEY_SIZE;
  const float skip = skips ? skips[head] : 0;
  slots += column * KEY_SIZE;
  Floats state[PACKS], slice[PACKS];
  load_slice(real && source >= 0 ? slots + source * slots_stride : nullptr, member, state);

  for (int done = 0; done < length; done += TEAMS) {
    const int index = min(done + team, length - 1);
    const float* row = index < replayed ? log + meta.replays[replay_start + index] * log_stride
                                        : prepared + (origin + index) * prepared_stride;
    Token& fetched = tokens[team];
    stage(row + KEYS_AT + group_at, member, 1, fetched.key);
    stage(row + QUERIES_AT + group_at, member, rsqrtf(KEY_SIZE), fetched.query);
    for (int at = member; at < TEAMS; at += TEAM)
      fetched.values[at] = first + at < VALUE_SIZE ? row[VALUES_AT + column - team + at] : 0;
    if (member == 0) {
      fetched.decay = row[CHANNELS + head], fetched.gain = row[CHANNELS + HEADS + head];
      fetched.save = index < replayed ? -1 : meta.saves[origin + index];
    }
    __syncthreads();

    for (int at = done; at < min(done + TEAMS, length); ++at) {
      const Token& token = tokens[at - done];
      const float value = token.values[team], decay = token.decay;
      load_slice(token.key, member, slice);
      const float surprise = DELTA ? fmaf(-decay, team_dot(slice, state), value) : value;
      const float change = __fmul_rn(surprise, token.gain);
      EACH(p, PACKS) EACH_LANE(i)
        state[p][i] = fmaf(state[p][i], decay, __fmul_rn(slice[p][i], change));
      if (real && token.save >= 0) store_slice(slots + token.save * slots_stride, member, state);
      if (at < replayed) continue;
      load_slice(token.query, member, slice);
      const float y = fmaf(skip, value, team_dot(slice, state));
      if (real && member == 0) out[(origin + at) * out_stride + column] = T(y);
    }
    __syncthreads();
  }
}
