// What the kernels of survey.cu learn of one row. A warp reads it with a lane for each slice, or
// for each shortlisted token, so the whole warp must call these methods.

constexpr int RACES = 4;  // With a top-p of 0.5, under 1% of rows need more.

#define EACH_RACE(race) _Pragma("unroll") for (int race = 0; race < RACES; ++race)

// The winners of a row's first races, each among the scores above the last winner's. A token is -1
// where the shortlist cannot tell.
struct Races {
  int tokens[RACES];
  float scores[RACES];
};

struct Survey {
  Rank tops[WARP];
  Rank shortlist[WARP];  // by noisy score, in no order
  float masses[WARP];  // relative to the slice's own top
  float above[RACES][WARP];  // the mass above each race's winner
  int listed;  // If this exceeds WARP, the shortlist is incomplete.

  __device__ static Survey& of(long long* surveys, int row) {
    return reinterpret_cast<Survey*>(surveys)[row];
  }

  __device__ static int lane() { return threadIdx.x % WARP; }

  __device__ Rank top(int slices) const {
    return team_reduce(lane() < slices ? tops[lane()] : 0, Max());
  }

  __device__ float total_mass(int slices, float best, float sharpness) const {
    float mass = 0;
    if (lane() < slices) mass = masses[lane()] * __expf((score_of(tops[lane()]) - best) * sharpness);
    return team_reduce(mass, Sum());
  }

  __device__ Races races(Scores row) const {
    const Rank own = lane() < listed && listed <= WARP ? shortlist[lane()] : 0;
    const float score = own ? row[token_of(own)] : NEVER;
    Races races;
    float floor = NEVER;
    EACH_RACE(race) {
      const Rank leader = team_reduce(score > floor ? own : 0, Max());
      floor = Max()(floor, team_reduce(own == leader ? score : NEVER, Max()));
      races.tokens[race] = token_of(leader);
      races.scores[race] = floor;
    }
    return races;
  }

  // Returns the first of the races' winners that top-p keeps, or -1 if that takes more races.
  __device__ int winner(Scores row, int slices, float best, float sharpness, float top_p) const {
    const Races known = races(row);
    if (top_p >= 1) return known.tokens[0];
    const float most_above = top_p * total_mass(slices, best, sharpness);
    int kept = -1;
    EACH_RACE(race) {
      const float mass = team_reduce(lane() < slices ? above[race][lane()] : 0, Sum());
      if (kept < 0 && (known.scores[race] == best || mass < most_above)) kept = known.tokens[race];
    }
    return kept;
  }
};

static_assert(sizeof(Survey) == 8 * SURVEY_WORDS);
