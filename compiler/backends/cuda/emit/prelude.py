"""The C++ helpers that CUDA kernels call. A kernel's source holds those that it needs, and includes nothing."""

import re
from collections.abc import Mapping

HELPERS = {
    "Pack": """
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };
""",
    "load_pack": """
template <int N, class T> __device__ inline Pack<T, N> load_pack(const T* from, bool aligned) {
  if (aligned) return *(const Pack<T, N>*)from;
  Pack<T, N> pack;
  for (int lane = 0; lane < N; ++lane) pack.at[lane] = from[lane];
  return pack;
}
""",
    "store_pack": """
template <class T, int N> __device__ inline void store_pack(T* to, const Pack<T, N>& pack, bool aligned) {
  if (aligned) *(Pack<T, N>*)to = pack;
  else for (int lane = 0; lane < N; ++lane) to[lane] = pack.at[lane];
}
""",
    "from_bfloat16": """
__device__ inline float from_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }
""",
    "to_bfloat16": """
__device__ inline unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800 && !defined(ZYXC_EMULATED)
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  unsigned bits = __float_as_uint(x);
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
""",
    "from_float16": """
#ifndef ZYXC_EMULATED
__device__ inline float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#endif
""",
    "to_float16": """
#ifndef ZYXC_EMULATED
__device__ inline unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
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
    "same_bits": """
template <class To, class From> __device__ inline To same_bits(From x) {
  To y = To();
  memcpy(&y, &x, sizeof x < sizeof y ? sizeof x : sizeof y);
  return y;
}
""",
    "keep_best": """
// A NaN beats any number, and of equals the first wins.
template <bool Highest, class T, class I> __device__ inline void keep_best(T& best, I& place, T x, I at) {
  bool is_level = x == best || (x != x && best != best);
  if (is_level ? at < place : x != x || (Highest ? x > best : x < best)) best = x, place = at;
}
""",
    "scan_team": """
// Returns `carry` with the terms of the members before this one, and leaves in `carry` those of all.
template <int Size, class T, class Both> __device__ inline T scan_team(T term, T& carry, T* board, Both both) {
  constexpr int width = Size < 32 ? Size : 32;
  const int lane = threadIdx.x % width, warp = threadIdx.x / 32;
  T before = carry;
  if constexpr (Size == 1) {
    carry = both(carry, term);
    return before;
  } else {
    for (int by = 1; by < width; by *= 2) {
      T other = __shfl_up_sync(~0u, term, by, width);
      if (lane >= by) term = both(other, term);
    }
    T in_warp = __shfl_up_sync(~0u, term, 1, width);
    if constexpr (Size <= 32) {
      carry = both(carry, __shfl_sync(~0u, term, width - 1, width));
    } else {
      __syncthreads();
      if (lane == 31) board[warp] = term;
      __syncthreads();
      for (int each = 0; each < Size / 32; ++each) {
        if (each == warp) before = carry;
        carry = both(carry, board[each]);
      }
    }
    return lane ? both(before, in_warp) : before;
  }
}
""",
    "bitonic_step": """
template <int Size, class I, class Order>
__device__ inline void bitonic_step(I count, I half, I distance, Order order) {
  for (I pair = threadIdx.x % Size, low; (low = 2 * pair - (pair & (distance - 1))) < count; pair += Size) {
    I high = low ^ (distance == half ? 2 * half - 1 : distance);
    if (high < count) order(low, high);
  }
  __syncthreads();
}
""",
    "bitonic_argsort": """
// Every comparison puts the lesser first, so a row needs no padding: pairs that reach past its end are skipped.
// Steps that stay within a tile run in shared memory, and the others on the stored positions.
template <int Tile, int Size, class Key, class At, class I, class K>
__device__ inline void bitonic_argsort(Key key, At at, I length, K* keys, I* places, bool is_needed) {
  const int member = threadIdx.x % Size;
  auto precedes = [](K x, I i, K y, I j) {
    return x < y || (x == x && y != y) || (i < j && (x == y || (x != x && y != y)));
  };
  auto order_stored = [&](I low, I high) {
    I i = at(low), j = at(high);
    if (precedes(key(j), j, key(i), i)) at(low) = j, at(high) = i;
  };
  auto order_shared = [&](I low, I high) {
    K x = keys[low], y = keys[high];
    I i = places[low], j = places[high];
    if (precedes(y, j, x, i)) keys[low] = y, keys[high] = x, places[low] = j, places[high] = i;
  };
  for (I half = Tile / 2; half < Tile || half < length; half *= 2) {
    for (I distance = half; distance >= Tile; distance /= 2)
      bitonic_step<Size>(length, half, distance, order_stored);
    for (I start = 0; start < length; start += Tile) {
      const I count = length - start < Tile ? length - start : Tile;
      for (int i = member; i < count; i += Size) {
        places[i] = half < Tile ? start + i : (I)at(start + i);
        keys[i] = key(places[i]);
      }
      __syncthreads();
      for (I run = half < Tile ? 1 : half; run <= half && (half >= Tile || run < count); run *= 2)
        for (I distance = run < Tile ? run : Tile / 2; distance; distance /= 2)
          bitonic_step<Size>(count, run, distance, order_shared);
      for (int i = member; is_needed && i < count; i += Size) at(start + i) = places[i];
      __syncthreads();
    }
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


def prelude(body: str, helpers: Mapping[str, str]) -> str:
    """A helper may use those that come before it."""
    mentioned, needed = set(re.findall(r"\w+", body)), []
    for name, source in reversed(list(helpers.items())):
        if name in mentioned:
            mentioned.update(re.findall(r"\w+", source))
            needed.append(source)
    return "".join(reversed(needed))
