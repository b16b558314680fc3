"""The C++ helpers that reach the tensor cores. Every thread of a warp must call one together.

`load_fragments` is given, by lanes 8i to 8i + 7, the rows of the i-th of four 8x8 matrices in shared memory. Of each,
a lane gets two elements of row `lane / 4`, from column `lane % 4 * 2`. `load_transposed_fragments` transposes
them first.

`mma_*` adds a 16x16 matrix times a 16x8 one to sums of which a lane has those same two columns, in rows `lane / 4`
(`top`) and 8 below it (`bottom`).
"""

_LOAD = """
#ifndef ZYXC_EMULATED
__device__ inline void {name}(unsigned* into, const unsigned short* row) {{
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}}
#endif
"""
_MULTIPLY = """
#ifndef ZYXC_EMULATED
__device__ inline void {name}(float* top, float* bottom, const unsigned* a, unsigned b0, unsigned b1) {{
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{type}.{type}.f32 "
               "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
               : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}}
#endif
"""
# Both instructions give the operand that is no NaN.
_CLAMP = """
#ifndef ZYXC_EMULATED
__device__ inline unsigned {name}(unsigned pair) {{
  asm("min.{type}x2 %0, %0, %1; max.{type}x2 %0, %0, %2;"
      : "+r"(pair) : "r"({highest}u), "r"({highest}u | 0x80008000u));
  return pair;
}}
#endif
"""

TILE_HELPERS = {
    **{
        name: _CLAMP.format(name=name, type=type, highest=highest)
        for name, type, highest in (
            ("finite_float16_pair", "f16", "0x7bff7bff"),
            ("finite_bfloat16_pair", "bf16", "0x7f7f7f7f"),
        )
    },
    **{
        name: _LOAD.format(name=name, transposed=transposed)
        for name, transposed in (("load_fragments", ""), ("load_transposed_fragments", ".trans"))
    },
    **{
        name: _MULTIPLY.format(name=name, type=type)
        for name, type in (("mma_float16", "f16"), ("mma_bfloat16", "bf16"))
    },
    # Each gives the leading bits of two floats as a pair of halves, and leaves the rest of them behind.
    "take_float16_terms": """
__device__ inline unsigned take_float16_terms(float* x) {
  unsigned short low = to_float16(x[0]), high = to_float16(x[1]);
  x[0] -= from_float16(low), x[1] -= from_float16(high);
  return low | (unsigned)high << 16;
}
""",
    "take_bfloat16_terms": """
__device__ inline unsigned take_bfloat16_terms(float* x) {
  unsigned low = __float_as_uint(x[0]) & 0xffff0000, high = __float_as_uint(x[1]) & 0xffff0000;
  x[0] -= __uint_as_float(low), x[1] -= __uint_as_float(high);
  return low >> 16 | high;
}
""",
}
