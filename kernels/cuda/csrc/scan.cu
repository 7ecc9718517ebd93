// The scan of a recurrent layer, which follows the convolution of recurrent.cu.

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
// next TEAMS tokens, and then all teams go through those tokens. A sequence with no replays and at
// least `chunked_from` tokens is left to recurrent/chunks.py.
extern "C" __global__ void __launch_bounds__(128) scan(
    const float* prepared, long long prepared_stride, const float* skips,
    float* slots, long long slots_stride, const float* log, long long log_stride,
    RecurrentMetadata meta, T* out, long long out_stride, int chunked_from) {
  struct alignas(16) Token {
    float key[KEY_SIZE], query[KEY_SIZE], values[TEAMS], decay, gain;
    int save;
  };
  __shared__ Token tokens[TEAMS];
  await_inputs();
  constexpr int BLOCKS = (VALUE_SIZE + TEAMS - 1) / TEAMS;
  const int seq = blockIdx.y, head = blockIdx.x / BLOCKS, first = blockIdx.x % BLOCKS * TEAMS;
  const int team = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
  const int replay_start = meta.replay_starts[seq];
  const int replayed = meta.replay_starts[seq + 1] - replay_start;
  const int origin = meta.starts[seq] - replayed, length = meta.starts[seq + 1] - origin;
  if (!length || (!replayed && length >= chunked_from)) return;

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
