#pragma once

#include "operation.h"

// [tokens][heads][size], with any gaps between heads.
struct ByHead {
  Rows tokens;
  Int head_stride;

  Rows head(Int index) const { return tokens.from(0, index * head_stride); }
};
