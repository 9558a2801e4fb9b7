// Moves the argument up by 10, where the asymptotic series is good to 5e-17, and reflects a negative one.
// Terms cancel near the zeros, so float works in double too.
static __device__ __noinline__ double digamma(double x) {
  const double z = x < 0 ? 1 - x : x, inverse = 1 / (z + 10), square = inverse * inverse;
  const double terms[] = {1. / 12, -691. / 32760, 1. / 132, -1. / 240, 1. / 252, -1. / 120, 1. / 12};
  double series = 0;
#pragma unroll
  for (int k = 0; k < 7; k++) series = fma(series, square, terms[k]);
  double total = log(z + 10) - inverse * fma(inverse, series, 0.5);
  for (int step = 9; step >= 0; step--) total -= 1 / (z + step);
  if (x > 0) return total;
  const double pi = 3.141592653589793, turn = x - rint(x);
  return turn == 0 ? bit_cast<double>(0x7ff8000000000000ull) : total - pi * cospi(turn) / sinpi(turn);
}
