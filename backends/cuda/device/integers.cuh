// Integer operations that have an answer for every input, where C++ has none.
template <class T> DEVICE T sub(T a, T b) { return (T)((u64)a - (u64)b); }
template <class T> DEVICE T negate(T x) { return sub<T>(0, x); }
template <class T> DEVICE T absolute(T x) { return x > 0 || (T)-1 > 0 ? x : negate(x); }
template <class T> DEVICE T divide(T a, T b) { return b == 0 ? (T)-1 : (T)-1 < 1 && b == (T)-1 ? negate(a) : (T)(a / b); }
template <class T> DEVICE T modulo(T a, T b) { return sub(a, mul(divide(a, b), b)); }

// A shift by the width or more, or by a negative amount, moves every bit out.
template <class T> DEVICE Bits<sizeof(T)> bits_of(T x) { return bit_cast<Bits<sizeof(T)>>(x); }
template <class T> DEVICE T shift_left(T x, T by) { return bits_of(by) < 8 * sizeof x ? (T)((bits_of(x) + 0u) << by) : 0; }
template <class T> DEVICE T shift_right_logical(T x, T by) { return bits_of(by) < 8 * sizeof x ? (T)(bits_of(x) >> by) : 0; }
template <class T> DEVICE T shift_right_arithmetic(T x, T by) {
  const T fill = negate<T>(bits_of(x) >> (8 * sizeof x - 1));
  return shift_right_logical<T>(x ^ fill, by) ^ fill;
}
template <class T> DEVICE T population_count(T x) { return __popcll(bits_of(x)); }
template <class T> DEVICE T clz(T x) { return __clzll(bits_of(x)) - (64 - 8 * sizeof x); }

// A float rounded towards zero into an integer type's range, with NaN as 0.
template <class T, class F> DEVICE T saturate(F x) {
  constexpr int BITS = 8 * sizeof(T) - ((T)-1 < 1);
  constexpr T HIGH = (T)(~0ull >> (64 - BITS)), LOW = (T)~HIGH;
  return x >= (F)2 * (F)(1ull << (BITS - 1)) ? HIGH : x > (F)LOW ? (T)x : x == x ? LOW : 0;
}

// Steps through the encodings of the float type T.
template <class T> DEVICE Register<T> next_after(Register<T> x, Register<T> towards) {
  if (x != x || towards != towards) return x + towards;
  if (x == towards) return towards;
  const u64 bits = bits_of(narrow<T>(x)), sign = (u64)(towards < 0) << (8 * sizeof(T) - 1);
  return widen(bit_cast<T>((Bits<sizeof(T)>)(x == 0 ? sign | 1 : (x < towards) == (x > 0) ? bits + 1 : bits - 1)));
}
