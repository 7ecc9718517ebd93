// Transposes floats, a square at a time.
#pragma once

#include <utility>

#include "../core/operation.h"

// Alternates the lanes of a and b, from lane FIRST on.
template <int FIRST, int... LANE>
INLINE Floats zip_lanes(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
  return Floats{(LANE % 2 ? b : a)[FIRST + LANE / 2]...};
}

// Transposes a square of LANES rows, each one vector wide.
INLINE void transpose_square(Rows from, Rows to) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  Floats rows[LANES], zipped[LANES];
  UNROLL for (int r = 0; r < LANES; r++) rows[r] = load(from[r]);
  UNROLL for (int width = 1; width < LANES; width *= 2) {
    UNROLL for (int r = 0; r < LANES / 2; r++) {
      zipped[2 * r] = zip_lanes<0>(rows[r], rows[r + LANES / 2], lanes);
      zipped[2 * r + 1] = zip_lanes<LANES / 2>(rows[r], rows[r + LANES / 2], lanes);
    }
    UNROLL for (int r = 0; r < LANES; r++) rows[r] = zipped[r];
  }
  UNROLL for (int r = 0; r < LANES; r++) store(to[r], rows[r]);
}
