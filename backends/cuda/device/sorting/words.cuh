#include "core.cuh"
// A key's word is an unsigned integer in the same order, of which only the key's own number of bits vary.
// -0 equals 0 and all NaNs come last, unless floats are ordered `by_bits`.
template <int BYTES> struct WordOf { typedef u32 Type; };
template <> struct WordOf<8> { typedef u64 Type; };
template <class T> using Word = typename WordOf<sizeof(T)>::Type;

template <class W> DEVICE W float_word(W bits, W sign, W infinity, bool by_bits) {
  const W magnitude = bits & (sign - 1);
  if (!by_bits && magnitude > infinity) return sign | (sign - 1);
  return bits & sign && (by_bits || magnitude) ? sign - 1 - magnitude : sign | magnitude;
}
template <class T> DEVICE Word<T> word_of(T x, bool) {
  constexpr Word<T> IS_SIGNED = (T)-1 < (T)1;
  return (Word<T>)x + (IS_SIGNED << (8 * sizeof x - 1));
}
DEVICE u32 word_of(bool8 x, bool) { return widen(x); }
DEVICE u32 word_of(float16 x, bool by_bits) { return float_word<u32>(x.bits, 0x8000, 0x7c00, by_bits); }
DEVICE u32 word_of(bfloat16 x, bool by_bits) { return float_word<u32>(x.bits, 0x8000, 0x7f80, by_bits); }
DEVICE u32 word_of(float x, bool by_bits) {  // The same, in half the instructions.
  const i32 bits = by_bits ? bit_cast<i32>(x) : x == x ? bit_cast<i32>(x + 0.0f) : 0x7fffffff;
  return bits ^ (bits >> 31 | 1u << 31);
}
DEVICE u64 word_of(double x, bool by_bits) { return float_word(bit_cast<u64>(x), 1ull << 63, 0x7ffull << 52, by_bits); }

// What a sort reads: for each row, a list of `listed` positions, and the key at each.
// This list is `positions`, or if that is null, the whole row in order. Keys are looked up in rows of `length`, unless
// they lie `in_order`, each beside its position.
template <class T> struct KeyList {
  typedef Word<T> W;
  const T* keys;
  const i32* positions;
  i64 length, listed;
  bool in_order, descending, by_bits;

  __device__ i32 position(i64 row, i64 at) const { return positions ? positions[row * listed + at] : (i32)at; }
  __device__ T key(i64 row, i64 at) const {
    return in_order ? keys[row * listed + at] : keys[row * length + positions[row * listed + at]];
  }
  __device__ W word_of_key(T key) const { return descending ? ~word_of(key, by_bits) : word_of(key, by_bits); }
  __device__ W word(i64 row, i64 at) const { return word_of_key(key(row, at)); }
};
