typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC__
#pragma nv_diag_suppress 177  // A program uses only some of these helpers.
#endif
#define DEVICE static __device__ __forceinline__
#define FULL_WARP 0xffffffffu

// These types exist only in memory. `widen` brings one into a register, and `narrow` rounds a value to one.
struct bool8 { u8 bits; };
struct float16 { u16 bits; };
struct bfloat16 { u16 bits; };
struct alignas(8) complex64 { float re, im; };
struct alignas(16) complex128 { double re, im; };

template <int BYTES> struct Unsigned { using Type = u64; };
template <> struct Unsigned<1> { using Type = u8; };
template <> struct Unsigned<2> { using Type = u16; };
template <> struct Unsigned<4> { using Type = u32; };
template <int BYTES> using Bits = typename Unsigned<BYTES>::Type;
template <class To, class From> DEVICE To bit_cast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }

template <class T> DEVICE T infinity() { return bit_cast<float>(0x7f800000u); }

template <class T> DEVICE T widen(T x) { return x; }
DEVICE bool widen(bool8 x) { return x.bits != 0; }
DEVICE float widen(bfloat16 x) { return bit_cast<float>((u32)x.bits << 16); }
template <class T> DEVICE T encode(T x, T) { return x; }
DEVICE bool8 encode(bool x, bool8) { return {x}; }
DEVICE bfloat16 encode(float x, bfloat16) {
  const u32 bits = bit_cast<u32>(x), kept = bits >> 16;
  return {(u16)(x == x ? (bits + 0x7fff + (kept & 1)) >> 16 : bits & 0xffff ? kept | 0x40 : kept)};
}
#ifdef __CUDACC__
DEVICE float widen(float16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE float16 encode(float x, float16) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return {y}; }
#else
DEVICE float widen(float16 x) { return bit_cast<_Float16>(x); }
DEVICE float16 encode(float x, float16) { return bit_cast<float16>((_Float16)x); }
#endif
template <class T> using Register = decltype(widen(T()));
template <class T> DEVICE T narrow(Register<T> x) { return encode(x, T()); }
template <class T> DEVICE float rounded(float x) { return widen(narrow<T>(x)); }
#if __CUDA_ARCH__ >= 800
template <> __device__ __forceinline__ float rounded<bfloat16>(float x) {
  u32 y; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(x), "f"(0.f)); return bit_cast<float>(y);
}
#endif
DEVICE bfloat16 upper_half(float x) { return {(u16)(bit_cast<u32>(x) >> 16)}; }

// N neighbouring elements, which one instruction moves if they take at most 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };
template <int N, class T> DEVICE Pack<T, N> load(const T* from) { return *(const Pack<T, N>*)from; }
template <int N, class T> DEVICE void store(T* to, const Pack<T, N>& values) { *(Pack<T, N>*)to = values; }

// Integers wrap around, booleans add as `or`, and an extreme of floats keeps a NaN from either side.
template <class T> DEVICE T add(T a, T b) { return (T)((u64)a + (u64)b); }
template <class T> DEVICE T mul(T a, T b) { return (T)((u64)a * (u64)b); }
DEVICE float add(float a, float b) { return a + b; }
DEVICE float mul(float a, float b) { return a * b; }
DEVICE double add(double a, double b) { return a + b; }
DEVICE double mul(double a, double b) { return a * b; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800  // One instruction in place of three.
template <> __device__ __forceinline__ float maximum(float a, float b) {
  float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
}
template <> __device__ __forceinline__ float minimum(float a, float b) {
  float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
}
#endif
template <class T> DEVICE T multiply_add(T a, T b, T c) { return add(mul(a, b), c); }
DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

struct Add { template <class T> DEVICE T of(T a, T b) { return add(a, b); } };
struct Mul { template <class T> DEVICE T of(T a, T b) { return mul(a, b); } };
struct Max { template <class T> DEVICE T of(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> DEVICE T of(T a, T b) { return minimum(a, b); } };
