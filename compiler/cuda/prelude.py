"""The C++ helpers that CUDA kernels call. A kernel's source holds those that it needs, and includes nothing."""

import re

_HELPERS = {
    "from_bfloat16": """
__device__ inline float from_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }
""",
    "to_bfloat16": """
__device__ inline unsigned short to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
""",
    "from_float16": """
__device__ inline float from_float16(unsigned short bits) {
  unsigned size = (bits & 0x7fffu) << 13;
  size = size < 0x0f800000 ? __float_as_uint(__uint_as_float(size) * 0x1p112f) : size | 0x7f800000;
  return __uint_as_float(size | (bits & 0x8000u) << 16);
}
""",
    "to_float16": """
__device__ inline unsigned short to_float16(float x) {
  unsigned size = __float_as_uint(x) & 0x7fffffff, sign = __float_as_uint(x) >> 16 & 0x8000;
  if (x != x) return sign | 0x7e00;
  if (size < 0x38800000) return sign | (__float_as_uint(__uint_as_float(size) + 0.5f) - 0x3f000000);
  size = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  return sign | (size < 0x7c00 ? size : 0x7c00);
}
""",
    "narrow_to_odd": """
__device__ inline float narrow_to_odd(double x) {
  float nearest = (float)x;
  unsigned bits = __float_as_uint(nearest) - (fabs((double)nearest) > fabs(x));
  return __uint_as_float(bits | (nearest < x || nearest > x));
}
""",
    "to_int32": """
template <class T> __device__ inline int to_int32(T x) { return fabs(x) < 0x1p31 ? (int)x : -0x7fffffff - 1; }
""",
    "to_int64": """
template <class T> __device__ inline long long to_int64(T x) {
  return fabs(x) < 0x1p63 ? (long long)x : -0x7fffffffffffffffLL - 1;
}
""",
    "float_floor_divide": """
template <class T> __device__ inline T float_floor_divide(T x, T y) {
  if (y == 0) return x / y;
  T rest = fmod(x, y), exact = (x - rest) / y;
  if (rest != 0 && (y < 0) != (rest < 0)) exact -= 1;
  if (exact == 0) return copysign((T)0, x / y);
  return exact - floor(exact) > (T)0.5 ? floor(exact) + 1 : floor(exact);
}
""",
    "float_remainder": """
template <class T> __device__ inline T float_remainder(T x, T y) {
  T rest = fmod(x, y);
  return rest == 0 ? copysign((T)0, y) : (y < 0) != (rest < 0) ? rest + y : rest;
}
""",
    "signed_floor_divide": """
template <class T> __device__ inline T signed_floor_divide(T x, T y) {
  if (y == 0 || y == -1) return (T)((unsigned long long)x * y);
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}
""",
    "signed_remainder": """
template <class T> __device__ inline T signed_remainder(T x, T y) {
  if (y == 0 || y == -1) return 0;
  return x % y != 0 && (x < 0) != (y < 0) ? x % y + y : x % y;
}
""",
    "integer_power": """
__device__ inline unsigned long long integer_power(unsigned long long base, unsigned long long exponent) {
  unsigned long long result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
""",
    "half_after": """
__device__ inline unsigned short half_after(unsigned short bits, float x, float y) {
  return x == 0 ? (y < 0 ? 0x8001 : 1) : (x < y) != (x < 0) ? bits + 1 : bits - 1;
}
""",
    "heap_argsort": """
template <class Key, class At> __device__ inline void heap_argsort(Key key, At at, long long length) {
  auto before = [&](long long i, long long j) {
    auto x = key(i), y = key(j);
    return x < y || (x == x && y != y) || (i < j && (x == y || (x != x && y != y)));
  };
  auto sink = [&](long long moving, long long hole, long long end) {
    for (long long child; (child = 2 * hole + 1) < end; hole = child) {
      child += child + 1 < end && before(at(child), at(child + 1));
      if (!before(moving, at(child))) break;
      at(hole) = at(child);
    }
    at(hole) = moving;
  };
  for (long long i = length; i--;) sink(i, i, length);
  for (long long end = length; --end > 0;) {
    long long moving = at(end);
    at(end) = at(0);
    sink(moving, 0, end);
  }
}
""",
    "look_up": """
__device__ inline long long look_up(long long index, long long extent) {
  index += index < 0 ? extent : 0;
  return index >= 0 && index < extent ? index : 0;
}
""",
}


def prelude(body: str) -> str:
    called = set(re.findall(r"(\w+)\(", body))
    return "".join(source for name, source in _HELPERS.items() if name in called)
