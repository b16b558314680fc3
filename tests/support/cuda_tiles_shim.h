// The tensor cores' instructions, from the PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type"
// and "ldmatrix". There, a lane's `group` is its number / 4, and its `member` its number % 4.

static inline float emulated_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }

static inline float emulated_float16(unsigned short bits) {
  unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent ? __uint_as_float((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13)
                        : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

// Lane 8 * i + r names row r of matrix i. Four neighbouring lanes get a row, or with `.trans` a column.
UNCOUNTED static inline void emulated_ldmatrix(unsigned* into, const unsigned short* row, bool trans, int line) {
  if ((unsigned long)row % 16) emulated_fault("ldmatrix is given a row that is not aligned to 16 bytes");
#ifdef __SANITIZE_THREAD__
  // The eight rows of a matrix are read at once, like the 16 bytes of each of eight lanes.
  emulated_load(row, 16, __builtin_return_address(0));
#endif
  const unsigned short* const* rows = emulated_gather(row, ~0u, line);
  int group = emulated_lane() / 4, first = emulated_lane() % 4 * 2;
  for (int i = 0; i < 4; ++i, rows += 8) {
    unsigned low = trans ? rows[first][group] : rows[group][first];
    unsigned high = trans ? rows[first + 1][group] : rows[group][first + 1];
    into[i] = low | high << 16;
  }
}

// Element i of a lane's fragment is at:
//   a: row group + 8 * (i / 2 % 2),            column member * 2 + i % 2 + 8 * (i / 4)
//   b: row member * 2 + i % 2 + 8 * (i / 2),   column group
//   c: row group + 8 * (i / 2),                column member * 2 + i % 2
static inline void emulated_mma(float* top, float* bottom, const unsigned* a, unsigned b0, unsigned b1,
                                float (*widen)(unsigned short), int line) {
  struct Fragments { float a[8], b[4]; } mine;
  for (int i = 0; i < 8; ++i) mine.a[i] = widen(a[i / 2] >> i % 2 * 16);
  for (int i = 0; i < 4; ++i) mine.b[i] = widen((i < 2 ? b0 : b1) >> i % 2 * 16);
  const Fragments* lanes = emulated_gather(mine, ~0u, line);
  int group = emulated_lane() / 4, member = emulated_lane() % 4;
  for (int i = 0; i < 4; ++i) {
    const Fragments *row = lanes + 4 * group, *column = lanes + 4 * (member * 2 + i % 2);
    float* pair = i < 2 ? top : bottom;
    for (int k = 0; k < 16; ++k)
      pair[i % 2] += row[k % 8 / 2].a[k / 8 * 4 + i / 2 * 2 + k % 2] * column[k % 8 / 2].b[k / 8 * 2 + k % 2];
  }
}

INTRINSIC void load_fragments(unsigned* into, const unsigned short* row, HERE) {
  emulated_ldmatrix(into, row, false, line);
}
INTRINSIC void load_transposed_fragments(unsigned* into, const unsigned short* row, HERE) {
  emulated_ldmatrix(into, row, true, line);
}
INTRINSIC void mma_float16(float* top, float* bottom, const unsigned* a, unsigned b0, unsigned b1, HERE) {
  emulated_mma(top, bottom, a, b0, b1, emulated_float16, line);
}
INTRINSIC void mma_bfloat16(float* top, float* bottom, const unsigned* a, unsigned b0, unsigned b1, HERE) {
  emulated_mma(top, bottom, a, b0, b1, emulated_bfloat16, line);
}

// Its "min" and then "max" of a pair of halves with the ends of their range, in which NaN gives way.
template <unsigned highest> static inline unsigned emulated_finite(unsigned pair) {
  auto finite = [](unsigned x) { return (x & 0x7fff) <= highest ? x : x == 0x8001 + highest ? x - 1 : highest; };
  return finite(pair & 0xffff) | finite(pair >> 16) << 16;
}
#define finite_float16_pair emulated_finite<0x7bff>
#define finite_bfloat16_pair emulated_finite<0x7f7f>

// The PTX manual's "dp4a": each byte is extended as its operand's type says, and the sum wraps.
template <class A, class B> static inline unsigned emulated_dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += (A)(a >> bit) * (B)(b >> bit);
  return sum;
}

#define dot_int8_int8 emulated_dp4a<signed char, signed char>
#define dot_int8_uint8 emulated_dp4a<signed char, unsigned char>
#define dot_uint8_int8 emulated_dp4a<unsigned char, signed char>
#define dot_uint8_uint8 emulated_dp4a<unsigned char, unsigned char>

// The PTX manual's "cp.async". The target holds poison from when a copy starts until its thread has waited for it.
template <class P> static inline void start_copy(P* to, const P* from, bool is_inside) {
  if ((unsigned long)from % sizeof(P)) emulated_fault("an asynchronous copy's source is not aligned");
  P value = is_inside ? *from : P(), poison;
  __builtin_memset(&poison, 0xff, sizeof poison);
  *to = poison;
  emulated_start_copy(to, &value, sizeof value);
}
INTRINSIC void commit_copies() { emulated_commit_copies(); }
template <int later> INTRINSIC void await_copies() { emulated_await_copies(later); }
