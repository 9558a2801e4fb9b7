// `*to = Op::of(*to, value)`, where other threads may do the same. A narrow element changes within its 32-bit word.
template <class Op, class T> DEVICE void combine_atomically(Op, T* to, Register<T> value) {
  using Word = decltype(Bits<sizeof(T)>() + 0u);
  const int shift = (u64)to % sizeof(Word) * 8;
  Word* const word = (Word*)((char*)to - shift / 8);
  const Word mask = (Word)(Bits<sizeof(T)>)~0ull << shift;
  for (Word seen = *(volatile Word*)word;;) {
    const T total = narrow<T>(Op::of(widen(bit_cast<T>((Bits<sizeof(T)>)(seen >> shift))), value));
    const Word wanted = (seen & ~mask) | (Word)bit_cast<Bits<sizeof(T)>>(total) << shift;
    const Word found = atomicCAS(word, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}

#define NATIVE_ATOMIC(Op, T, function) DEVICE void combine_atomically(Op, T* to, T value) { function(to, value); }
NATIVE_ATOMIC(Add, float, atomicAdd) NATIVE_ATOMIC(Add, double, atomicAdd)
NATIVE_ATOMIC(Add, i32, atomicAdd) NATIVE_ATOMIC(Add, u32, atomicAdd) NATIVE_ATOMIC(Add, u64, atomicAdd)
NATIVE_ATOMIC(Max, i32, atomicMax) NATIVE_ATOMIC(Max, u32, atomicMax) NATIVE_ATOMIC(Max, i64, atomicMax)
NATIVE_ATOMIC(Min, i32, atomicMin) NATIVE_ATOMIC(Min, u32, atomicMin) NATIVE_ATOMIC(Min, i64, atomicMin)
DEVICE void combine_atomically(Add, i64* to, i64 value) { atomicAdd((u64*)to, (u64)value); }

// A pack in global memory, in one instruction for each 16 bytes. Each element is atomic by itself.
template <int N> DEVICE void add_atomically(float* to, const Pack<float, N>& x) {
  static_assert(N == 2 || N % 4 == 0, "no lane may be left over");
#if !defined(__CUDACC__) || (__CUDA_ARCH__ >= 900 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1201)
  if constexpr (N == 2) {
    atomicAdd((float2*)to, float2{x.at[0], x.at[1]});
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 4) atomicAdd((float4*)(to + i), float4{x.at[i], x.at[i + 1], x.at[i + 2], x.at[i + 3]});
  }
#else
  for (int lane = 0; lane < N; lane++) atomicAdd(&((Pack<float, N>*)to)->at[lane], x.at[lane]);
#endif
}
