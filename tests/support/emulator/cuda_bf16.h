struct __nv_bfloat16 {
  unsigned short bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) {  // to nearest, ties to even
    const unsigned wide = __float_as_uint(x);
    bits = x != x ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};
