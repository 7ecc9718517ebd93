// The activation functions. The launcher defines the kinds' numbers.

__device__ float activated(float x, int kind) {
  if (kind == IDENTITY) return x;
  if (kind == RELU2) return x * fmaxf(x, 0.0f);
  if (kind == GELU) return 0.5f * x * (1 + erff(x * 0.70710678f));
  // The tanh form of GELU is a sigmoid too: (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)).
  const float gate = kind == SILU ? x : 1.59576912f * (x + 0.044715f * x * x * x);
  return __fdividef(x, 1 + __expf(-gate));
}
