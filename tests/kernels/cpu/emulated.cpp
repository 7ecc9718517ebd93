// Checks the quantised layouts against plain loops, for instruction sets that need an emulator and
// so cannot run the Python tests. docs/quantisation.md has the commands.
#include <cmath>
#include <cstdio>
#include <random>

#include "quantised/routines.cpp"

constexpr Int INPUTS = 608, ROWS = 23, SPANS = INPUTS / 32;

std::mt19937 generator;

int random_int(int least, int most) { return least + generator() % (most - least + 1); }

float e4m3(int code) {
  int exponent = code >> 3 & 15, mantissa = code & 7;
  float size = std::ldexp(mantissa + 8 * (exponent > 0), std::max(exponent, 1) - 10);
  return code > 127 ? -size : size;
}

bool check(const char* name, const Description& layout) {
  bool tabled = &layout == &table_of_32s || &layout == &table_of_16s ||
                &layout == &table_of_three_bits;
  Int count = 1 << layout.bits;
  float values[256];
  uint8_t stored[256], table[64];
  for (int code = 0; code < count; code++) {
    values[code] = tabled ? random_int(-128, 127) : code - count / 2;
    if (&layout == &four_unsigned || &layout == &two_unsigned) values[code] = code;
    stored[code] = int(values[code]) + layout.zero;
    if (&layout == &float8) values[code] = e4m3(code), stored[code] = code;
  }
  for (int at = 0; at < 64; at++) table[at] = stored[at % 16 % count];

  static uint8_t codes[TILE_WIDTH][INPUTS];
  static float scales[TILE_WIDTH][SPANS], x[ROWS][INPUTS], prepared[ROWS][2 * INPUTS];
  static int8_t offsets[TILE_WIDTH][SPANS];
  for (Int o = 0; o < TILE_WIDTH; o++)
    for (Int k = 0; k < INPUTS; k++) {
      codes[o][k] = o < 2 ? o * (count - 1) : random_int(0, count - 1);  // the extremes too
      scales[o][k / 32] = random_int(-99, 99) / 64.f, offsets[o][k / 32] = random_int(-9, 9);
      if (&layout == &float8) offsets[o][k / 32] = 0;
    }
  for (Int r = 0; r < ROWS; r++)  // numbers that rounding leaves alone
    for (Int k = 0; k < INPUTS; k++) {
      x[r][k] = (r == 0 ? -127 : r == 1 || k % 16 == 0 ? 127 : random_int(-127, 127)) / 8.f;
      if (PAIRED_SUMS && layout.wide && k % 2) x[r][k] = copysign(x[r][k], -x[r][k - 1]);
    }

  alignas(CACHE_LINE) static char panel[2 * TILE_WIDTH * INPUTS];
  Int codes_at = 8 * 5 * TILE_WIDTH, chunk_bytes = codes_at + 32 * layout.bits * TILE_WIDTH;
  Factor scale{Factor::FLOAT32, 5, 0}, offset{Factor::INT8, 5, 8 * 4 * TILE_WIDTH};
  Factor none{Factor::FLOAT32, 0, -1};
  Part part{&layout.routines, panel, 0, TILE_WIDTH, INPUTS, 3 * chunk_bytes, chunk_bytes, codes_at,
            {scale, none}, {offset, none}, 0, table};
  layout.pack(part, {codes[0], tabled ? nullptr : stored, TILE_WIDTH, panel,
                     {{(char*)scales, SPANS, 32}, {}, {(char*)offsets, SPANS, 32}}});
  auto weight = [&](Int o, Int k) {
    return scales[o][k / 32] * values[codes[o][k]] - offsets[o][k / 32];
  };

  float together[ROWS][TILE_WIDTH], alone[TILE_WIDTH], row[INPUTS];
  auto multiply = [&](Int first, Int rows, float* out) {
    Rows left{prepared[first], 2 * INPUTS};
    layout.routines.multiply(part, {left, rows, panel, panel, 0, {out, TILE_WIDTH}, 0, TILE_WIDTH});
  };
  for (Int r = 0; r < ROWS; r++) layout.routines.prepare(part, x[r], prepared[r]);
  multiply(0, ROWS, together[0]);
  bool good = true;
  for (Int r = 0; r < ROWS; r++) {
    multiply(r, 1, alone);
    good &= !memcmp(alone, together[r], sizeof alone);
    layout.routines.multiply_streams(part, {prepared[r], panel, 1, 0, 0, alone});
    good &= !memcmp(alone, together[r], sizeof alone);
    for (Int o = 0; o < TILE_WIDTH; o++) {
      double sum = 0, size = 0;
      for (Int k = 0; k < INPUTS; k++)
        sum += weight(o, k) * x[r][k], size += fabs(weight(o, k) * x[r][k]);
      good &= fabs(alone[o] - sum) <= 1e-5 * size;
    }
  }
  for (Int o = 0; o < TILE_WIDTH; o++) {
    layout.routines.read_row(part, panel, o, 1, row);
    for (Int k = 0; k < INPUTS; k++) good &= row[k] == weight(o, k);
  }
  printf("%s: %s\n", name, good ? "ok" : "WRONG");
  return good;
}

int main() {
#define CHECK(layout) check(#layout, layout)
  return !(CHECK(two_unsigned) & CHECK(three_bits) & CHECK(table_of_three_bits) &
           CHECK(four_bits) & CHECK(four_unsigned) & CHECK(five_bits) & CHECK(six_bits) &
           CHECK(eight_bits) & CHECK(table_of_32s) & CHECK(table_of_16s) & CHECK(float8));
}
