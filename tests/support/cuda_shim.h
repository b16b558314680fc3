// CUDA's keywords, types and intrinsics for g++. Like NVRTC, it knows nothing of the C library but its mathematics.

#include "emulated_gpu.h"

#define ZYXC_EMULATED
#define __global__ static
#define __device__
#define __host__
#define __forceinline__ inline
#define __restrict__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Further apart than any can be long, which leaves room for guard pages.
#define __shared__ static __attribute__((aligned(1 << 16)))
#define INTRINSIC static inline __attribute__((always_inline, no_sanitize("undefined")))
// For a function whose own accesses are not those of the instruction that it stands for.
#define UNCOUNTED __attribute__((no_sanitize("thread")))

constexpr int warpSize = 32;

// Vectors

#define VECTORS(name, T) \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  INTRINSIC name##2 make_##name##2(T x, T y) { return {x, y}; } \
  INTRINSIC name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short) VECTORS(ushort, unsigned short)
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
VECTORS(float, float) VECTORS(double, double)

template <class T> static inline T __ldg(const T* from) { return *from; }
template <class T> static inline T __ldcg(const T* from) { return *from; }
template <class T> static inline T __ldcs(const T* from) { return *from; }
template <class T> static inline void __stcs(T* to, T value) { *to = value; }

// Mathematics

#define UNARY(name) \
  extern "C" { float name##f(float); double name(double); } \
  INTRINSIC float name(float x) { return name##f(x); }
#define BINARY(name) \
  extern "C" { float name##f(float, float); double name(double, double); } \
  INTRINSIC float name(float x, float y) { return name##f(x, y); }
#define ROUNDED(name, op) \
  INTRINSIC float __f##name##_rn(float x, float y) { return x op y; } \
  INTRINSIC double __d##name##_rn(double x, double y) { return x op y; }
#define ORDERED(T) \
  INTRINSIC T min(T x, T y) { return y < x ? y : x; } \
  INTRINSIC T max(T x, T y) { return x < y ? y : x; }
#define BITS(name, From, To) INTRINSIC To name(From x) { return __builtin_bit_cast(To, x); }

UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(erf)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(hypot) BINARY(atan2) BINARY(fmod) BINARY(copysign) BINARY(nextafter) BINARY(fmin) BINARY(fmax)
ROUNDED(add, +) ROUNDED(sub, -) ROUNDED(mul, *) ROUNDED(div, /)
ORDERED(int) ORDERED(unsigned) ORDERED(long long) ORDERED(unsigned long long)
BITS(__uint_as_float, unsigned, float) BITS(__float_as_uint, float, unsigned)
BITS(__int_as_float, int, float) BITS(__float_as_int, float, int)
BITS(__longlong_as_double, long long, double) BITS(__double_as_longlong, double, long long)

extern "C" { float fmaf(float, float, float); double fma(double, double, double); void* memcpy(void*, const void*, unsigned long); }
INTRINSIC float fma(float x, float y, float z) { return fmaf(x, y, z); }
INTRINSIC float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
INTRINSIC double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
INTRINSIC int __popc(unsigned x) { return __builtin_popcount(x); }
INTRINSIC int __ffs(int x) { return __builtin_ffs(x); }
INTRINSIC int __clz(int x) { return x ? __builtin_clz(x) : 32; }
INTRINSIC int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
INTRINSIC unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }

// The prelude has these as single instructions.

static inline float from_float16(unsigned short bits) {
  unsigned size = (bits & 0x7fffu) << 13;
  size = size < 0x0f800000 ? __float_as_uint(__uint_as_float(size) * 0x1p112f) : size | 0x7f800000;
  return __uint_as_float(size | (bits & 0x8000u) << 16);
}
static inline unsigned short to_float16(float x) {
  unsigned size = __float_as_uint(x) & 0x7fffffff, sign = __float_as_uint(x) >> 16 & 0x8000;
  if (x != x) return sign | 0x7e00;
  if (size < 0x38800000) return sign | (__float_as_uint(__uint_as_float(size) + 0.5f) - 0x3f000000);
  size = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  return sign | (size < 0x7c00 ? size : 0x7c00);
}

// Threads that wait for each other. A call is known by its line, so that those which diverge are caught.

#define HERE int line = __builtin_LINE()

// What each of the warp's 32 lanes gives as `mine`.
template <class T> INTRINSIC const T* emulated_gather(const T& mine, unsigned mask = ~0u, HERE) {
  return (const T*)emulated_exchange(mask, &mine, sizeof mine, line);
}

INTRINSIC int emulated_lane() { return threadIdx.x % 32; }
INTRINSIC void __syncthreads(HERE) { emulated_barrier(0, line); }
INTRINSIC int __syncthreads_count(int vote, HERE) { return emulated_barrier(vote, line); }
INTRINSIC int __syncthreads_or(int vote, HERE) { return emulated_barrier(vote, line) != 0; }
INTRINSIC int __syncthreads_and(int vote, HERE) { return emulated_barrier(!vote, line) == 0; }
INTRINSIC void __syncwarp(unsigned mask = ~0u, HERE) { emulated_gather(0, mask, line); }
INTRINSIC void __threadfence() {}
INTRINSIC void __trap() { emulated_fault("trap"); }

// `source` is a lane, which may depend on this `lane`, on the `first` of its group, and on `by`.
#define SHUFFLE(name, source) \
  template <class T> static inline auto name(unsigned mask, T value, int by, int width = 32, HERE) { \
    int lane = emulated_lane(), first = lane & -width; \
    return emulated_gather(+value, mask, line)[source]; \
  }
SHUFFLE(__shfl_sync, first + (by & (width - 1)))
SHUFFLE(__shfl_up_sync, lane - by < first ? lane : lane - by)
SHUFFLE(__shfl_down_sync, lane + by >= first + width ? lane : lane + by)
SHUFFLE(__shfl_xor_sync, (lane ^ by) >= first + width ? lane : lane ^ by)

template <class T> static inline unsigned emulated_match(unsigned mask, T mine, T wanted, int line) {
  const T* all = emulated_gather(mine, mask, line);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(all[lane] == wanted) << lane;
  return lanes & emulated_partners();
}
template <class T> INTRINSIC unsigned __match_any_sync(unsigned mask, T x, HERE) { return emulated_match(mask, x, x, line); }
INTRINSIC unsigned __ballot_sync(unsigned mask, int vote, HERE) { return emulated_match(mask, vote != 0, true, line); }
INTRINSIC int __any_sync(unsigned mask, int vote, HERE) { return __ballot_sync(mask, vote, line) != 0; }
INTRINSIC int __all_sync(unsigned mask, int vote, HERE) { return __ballot_sync(mask, !vote, line) == 0; }

// Atomics. There are none for floats, since their results would depend on the order of threads.

#define ATOMIC(name, T, updated) \
  static inline T atomic##name(T* at, T x) { T old = *at; *at = updated; return old; }
#define ATOMICS(T) \
  ATOMIC(Add, T, (unsigned long long)old + x) ATOMIC(Min, T, min(old, x)) ATOMIC(Max, T, max(old, x)) \
  ATOMIC(And, T, old & x) ATOMIC(Or, T, old | x) ATOMIC(Exch, T, x) \
  static inline T atomicCAS(T* at, T expected, T x) { T old = *at; if (old == expected) *at = x; return old; }
ATOMIC(Inc, unsigned, old >= x ? 0 : old + 1)
ATOMICS(int) ATOMICS(unsigned) ATOMICS(unsigned long long)

#if __has_include("cuda_tiles_shim.h")
#include "cuda_tiles_shim.h"
#endif

// So that a kernel may use these names.
#undef INTRINSIC
#undef VECTORS
#undef UNARY
#undef BINARY
#undef ROUNDED
#undef ORDERED
#undef BITS
#undef HERE
#undef SHUFFLE
#undef ATOMIC
#undef ATOMICS
