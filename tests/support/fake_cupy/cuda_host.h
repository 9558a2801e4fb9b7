// What CUDA C++ has and g++ lacks, so that kernels compile unchanged for the CPU. cuda_host.cpp runs them.
// It shows wrong values, stray accesses and misused barriers. It shows nothing of speed, or of races between blocks.
#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // Blocks run one at a time, and a module has no other variables.
#define HOST_EXPORT __attribute__((visibility("default")))

struct uint3 { unsigned x, y, z; };
extern HOST_EXPORT uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace host {
typedef unsigned long long Word;

// Each of these waits for the other threads. `site` tells one call in the source from another.
HOST_EXPORT int meet_block(int site, bool vote);                       // Gives the number of votes.
HOST_EXPORT const Word* meet_warp(int site, unsigned mask, Word mine);  // Gives each lane's word.
HOST_EXPORT void await_other_blocks();  // Lets them run. It is for a thread that spins.
[[noreturn]] HOST_EXPORT void fail(const char* format, ...);
HOST_EXPORT double erfinv(double), sinpi(double), cospi(double), rsqrt(double);

template <class To, class From> inline To bits(From x) {
  To y{};
  memcpy(&y, &x, sizeof x < sizeof y ? sizeof x : sizeof y);
  return y;
}

enum Shuffle { INDEX, UP, DOWN, XOR };
inline Word shuffle_word(int site, Shuffle kind, unsigned mask, Word mine, int operand, int width) {
  if (width < 1 || width > 32 || width & (width - 1)) fail("a shuffle has the width %d", width);
  const int lane = threadIdx.x % 32, first = lane & -width, by = operand & 31;
  const int from = kind == INDEX ? first + by % width : kind == UP ? lane - by : kind == DOWN ? lane + by : lane ^ by;
  return meet_warp(site, mask, mine)[from >= first + width || (kind == UP && from < first) ? lane : from];
}
inline unsigned match_word(int site, unsigned mask, Word mine, Word wanted) {
  const Word* words = meet_warp(site, mask, mine);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; lane++) lanes |= unsigned(words[lane] == wanted) << lane;
  return lanes & mask;
}
inline unsigned ballot(int site, unsigned mask, int vote) { return match_word(site, mask, vote != 0, 1); }
inline int all(int site, unsigned mask, int vote) { return ballot(site, mask, vote) == mask; }
inline void sync_warp(int site, unsigned mask = ~0u) { meet_warp(site, mask, 0); }

// Overloads, as in CUDA: narrower integers become ints, and a structure is refused.
#define HOST_WARP_TYPE(T)                                                                   \
  inline T shuffle(int site, Shuffle kind, unsigned mask, T x, int operand, int width = 32) { \
    return bits<T>(shuffle_word(site, kind, mask, bits<Word>(x), operand, width));          \
  }                                                                                         \
  inline unsigned match(int site, unsigned mask, T x) { return match_word(site, mask, bits<Word>(x), bits<Word>(x)); }
HOST_WARP_TYPE(int) HOST_WARP_TYPE(unsigned) HOST_WARP_TYPE(long) HOST_WARP_TYPE(unsigned long)
HOST_WARP_TYPE(long long) HOST_WARP_TYPE(Word) HOST_WARP_TYPE(float) HOST_WARP_TYPE(double)

template <class T> inline T exchange(T* at, T value) {
  if ((Word)at % sizeof(T)) fail("an atomic operation has a misaligned address");
  const T old = *at;
  *at = value;
  return old;
}
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline bool is_shared(const void* at);

extern HOST_EXPORT char *dynamic_bytes, *dynamic_end;  // The shared memory that the launch asked for.
inline bool is_dynamic(const void* at) { return at >= dynamic_bytes && at < dynamic_end; }

// tensor_cores.h defines these.
enum Operand { BF16, F16, TF32, S8 };
HOST_EXPORT void mma(Operand kind, void* c, const unsigned* a, unsigned b0, unsigned b1);
HOST_EXPORT void ldmatrix(bool is_transposed, unsigned* r, const void* line);
HOST_EXPORT void start_copy(void* to, const void* data, int bytes), commit_copies(), await_copies(int pending);
template <int BYTES> inline void copy_async(void* to, const void* from, bool is_inside) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async has no such size");
  if (is_inside && ((Word)from % BYTES || is_shared(from))) fail("cp.async cannot read from %p", from);
  struct Data { char bytes[BYTES]; } data = {};
  if (is_inside) data = *(const Data*)from;  // Here, so that the sanitiser sees it.
  start_copy(to, &data, BYTES);
}
inline unsigned to_tf32(float x) { return (bits<unsigned>(x) + (isfinite(x) ? 0x1000 : 0)) & ~0x1fffu; }

template <class To, class From> inline To saturated(From x, To least, To most) {
  return x != x ? (sizeof(To) == 4 && sizeof x == 4 ? 0 : To(1) << (8 * sizeof(To) - 1))
         : x <= (From)least ? least : x >= (From)most ? most : (To)x;
}
}  // namespace host

// A module's variables lie between these two symbols of the linker's.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
inline bool host::is_shared(const void* at) { return (at >= __bss_start && at < _end) || is_dynamic(at); }

#define HOST_SITE (__LINE__ * 256 + __COUNTER__ % 256)
#define __syncthreads() ((void)host::meet_block(HOST_SITE, false))
#define __syncthreads_count(...) host::meet_block(HOST_SITE, __VA_ARGS__)
#define __syncthreads_or(...) int(host::meet_block(HOST_SITE, __VA_ARGS__) > 0)
#define __syncthreads_and(...) int(host::meet_block(HOST_SITE, !(__VA_ARGS__)) == 0)
#define __syncwarp(...) host::sync_warp(HOST_SITE __VA_OPT__(,) __VA_ARGS__)
#define __shfl_sync(...) host::shuffle(HOST_SITE, host::INDEX, __VA_ARGS__)
#define __shfl_up_sync(...) host::shuffle(HOST_SITE, host::UP, __VA_ARGS__)
#define __shfl_down_sync(...) host::shuffle(HOST_SITE, host::DOWN, __VA_ARGS__)
#define __shfl_xor_sync(...) host::shuffle(HOST_SITE, host::XOR, __VA_ARGS__)
#define __ballot_sync(...) host::ballot(HOST_SITE, __VA_ARGS__)
#define __any_sync(...) int(host::ballot(HOST_SITE, __VA_ARGS__) != 0)
#define __all_sync(...) host::all(HOST_SITE, __VA_ARGS__)
#define __match_any_sync(...) host::match(HOST_SITE, __VA_ARGS__)
inline void __threadfence() {}
inline void __threadfence_block() {}
[[noreturn]] inline void __trap() { host::fail("the kernel trapped"); }
template <class T> inline T __ldg(const T* at) { return *at; }

// Atomic operations, for the types that sm_70 has them for.
#define HOST_ATOMIC(name, T, result) \
  inline T name(T* at, T x) { const T old = *at; (void)old; return host::exchange<T>(at, result); }
#define HOST_ATOMIC_EXTREMES(T) HOST_ATOMIC(atomicMin, T, x < old ? x : old) HOST_ATOMIC(atomicMax, T, x > old ? x : old)
#define HOST_ATOMIC_BITS(T) \
  HOST_ATOMIC(atomicAnd, T, old & x) HOST_ATOMIC(atomicOr, T, old | x) HOST_ATOMIC(atomicXor, T, old ^ x)
#define HOST_ATOMIC_SWAP(T) \
  inline T atomicCAS(T* at, T expected, T x) { return host::exchange<T>(at, *at == expected ? x : *at); }
#define HOST_ATOMIC_INTEGER(T)                                              \
  HOST_ATOMIC(atomicAdd, T, T((host::Word)old + x)) HOST_ATOMIC(atomicExch, T, x) \
  HOST_ATOMIC_EXTREMES(T) HOST_ATOMIC_BITS(T) HOST_ATOMIC_SWAP(T)
HOST_ATOMIC_INTEGER(int) HOST_ATOMIC_INTEGER(unsigned) HOST_ATOMIC_INTEGER(host::Word)
HOST_ATOMIC_EXTREMES(long long) HOST_ATOMIC_BITS(long long) HOST_ATOMIC_SWAP(unsigned short)
HOST_ATOMIC(atomicSub, int, int((unsigned)old - x)) HOST_ATOMIC(atomicSub, unsigned, old - x)
HOST_ATOMIC(atomicInc, unsigned, old >= x ? 0 : old + 1)
HOST_ATOMIC(atomicExch, float, x) HOST_ATOMIC(atomicAdd, double, old + x)
// In global memory, this one flushes denormals.
HOST_ATOMIC(atomicAdd, float, host::is_shared(at) ? old + x : host::flushed(host::flushed(old) + host::flushed(x)))
// From sm_90 on, there are these too.
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
inline void atomicAdd(float2* at, float2 x) {
  if ((host::Word)at % sizeof x || host::is_shared(at)) host::fail("a vector cannot be added atomically at %p", at);
  atomicAdd(&at->x, x.x), atomicAdd(&at->y, x.y);
}
inline void atomicAdd(float4* at, float4 x) {
  if ((host::Word)at % sizeof x || host::is_shared(at)) host::fail("a vector cannot be added atomically at %p", at);
  atomicAdd(&at->x, x.x), atomicAdd(&at->y, x.y), atomicAdd(&at->z, x.z), atomicAdd(&at->w, x.w);
}

#define HOST_EXTREMES(Result, A, B)                                                  \
  inline Result min(A a, B b) { return (Result)a < (Result)b ? (Result)a : (Result)b; } \
  inline Result max(A a, B b) { return (Result)a > (Result)b ? (Result)a : (Result)b; }
#define HOST_INTEGER_EXTREMES(T)                                                  \
  HOST_EXTREMES(T, T, T) HOST_EXTREMES(unsigned T, unsigned T, unsigned T) \
  HOST_EXTREMES(unsigned T, T, unsigned T) HOST_EXTREMES(unsigned T, unsigned T, T)
#define HOST_FLOAT_EXTREMES(Result, A, B)                                 \
  inline Result min(A a, B b) { return fmin((Result)a, (Result)b); } \
  inline Result max(A a, B b) { return fmax((Result)a, (Result)b); }
HOST_INTEGER_EXTREMES(int) HOST_INTEGER_EXTREMES(long) HOST_INTEGER_EXTREMES(long long)
HOST_FLOAT_EXTREMES(float, float, float) HOST_FLOAT_EXTREMES(double, double, double)
HOST_FLOAT_EXTREMES(double, float, double) HOST_FLOAT_EXTREMES(double, double, float)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(host::Word x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __brev(unsigned x) {
  unsigned y = 0;
  for (int bit = 0; bit < 32; bit++) y |= (x >> bit & 1) << (31 - bit);
  return y;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned y = 0;
  for (int i = 0; i < 4; i++) y |= (((host::Word)high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return y;
}
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (host::Word)a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
inline host::Word __umul64hi(host::Word a, host::Word b) { return (unsigned __int128)a * b >> 64; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return ((host::Word)high << 32 | low) << (by & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return ((host::Word)high << 32 | low) >> (by & 31);
}

inline int __float_as_int(float x) { return host::bits<int>(x); }
inline unsigned __float_as_uint(float x) { return host::bits<unsigned>(x); }
inline float __int_as_float(int x) { return host::bits<float>(x); }
inline float __uint_as_float(unsigned x) { return host::bits<float>(x); }
inline long long __double_as_longlong(double x) { return host::bits<long long>(x); }
inline double __longlong_as_double(long long x) { return host::bits<double>(x); }
#define HOST_TRUNCATIONS(T)                                                                                   \
  inline int __##T##2int_rz(T x) { return host::saturated<int>(x, -__INT_MAX__ - 1, __INT_MAX__); }           \
  inline unsigned __##T##2uint_rz(T x) { return host::saturated<unsigned>(x, 0, ~0u); }                       \
  inline long long __##T##2ll_rz(T x) { return host::saturated<long long>(x, -1ull / 2 + 1, -1ull / 2); } \
  inline host::Word __##T##2ull_rz(T x) { return host::saturated<host::Word>(x, 0, ~0ull); }
HOST_TRUNCATIONS(float) HOST_TRUNCATIONS(double)

// The maths that glibc lacks. The names are macros, since its newest versions declare some of them.
#define HOST_MATHS(name)                                             \
  inline double host_##name(double x) { return host::name(x); } \
  inline float host_##name(float x) { return host::name(x); }   \
  inline float host_##name##f(float x) { return host::name(x); }
HOST_MATHS(erfinv) HOST_MATHS(sinpi) HOST_MATHS(cospi) HOST_MATHS(rsqrt)
inline void sincospi(double x, double* sine, double* cosine) { *sine = host::sinpi(x), *cosine = host::cospi(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = host::sinpi(x), *cosine = host::cospi(x); }
inline void sincospi(float x, float* sine, float* cosine) { sincospif(x, sine, cosine); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
#ifndef HOST_SCHEDULER
#define erfinv host_erfinv
#define erfinvf host_erfinvf
#define sinpi host_sinpi
#define sinpif host_sinpif
#define cospi host_cospi
#define cospif host_cospif
#define rsqrt host_rsqrt
#define rsqrtf host_rsqrtf
#endif
