// Enough of CUDA for kernels whose threads never wait for each other to run on a CPU, one thread at a time.

#define __global__
#define __device__ static

struct Dim { unsigned x; };
static Dim blockIdx, blockDim, threadIdx, gridDim;

#define UNARY(name) \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
  static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }
#define ROUNDED(name, op) \
  static inline float __f##name##_rn(float x, float y) { return x op y; } \
  static inline double __d##name##_rn(double x, double y) { return x op y; }

UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(erf)
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(hypot) BINARY(atan2) BINARY(fmod) BINARY(copysign) BINARY(nextafter)
ROUNDED(add, +) ROUNDED(sub, -) ROUNDED(mul, *)

static inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

template <class... Pointers>
static void call(void (*kernel)(Pointers...), void** args) {
  // The arguments of a braced constructor call are evaluated in order.
  struct InOrder { InOrder(void (*kernel)(Pointers...), Pointers... pointers) { kernel(pointers...); } };
  InOrder{kernel, (Pointers)*args++...};
}

// The entry of a CPU kernel with one task, which runs the whole grid, last thread first.
#define LAUNCHER(name, blocks, threads) \
  extern "C" void launch_##name(void** args, long long, void*) { \
    gridDim.x = blocks, blockDim.x = threads; \
    for (blockIdx.x = blocks; blockIdx.x--;) \
      for (threadIdx.x = threads; threadIdx.x--;) call(in_##name::name, args); \
  }
