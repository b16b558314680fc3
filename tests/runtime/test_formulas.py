"""Sizes that are worked out natively, and the steps and memory that are laid out from them."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import compile_document
from hand_plans import kernel
from named_size_cases import CASES

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol
from zyxc.runtime.executable import Executable
from zyxc.runtime.memory import LARGE_BYTES, MOST_SLACK, varying_allocator
from zyxc.runtime.native.loader import LoadedKernel
from zyxc.runtime.native.steps import NUMBER, KernelCall, StepTable
from zyxc.runtime.shapes.formulas import Clamped, Formulas

A, B = Symbol("a", 0, 2**40, 8), Symbol("b", 1, 2**40, 8)
MARK = """
  %number = ptrtoint ptr %a1 to i64
  %mark = getelementptr i64, ptr %a0, i64 %task
  store i64 %number, ptr %mark
"""


def expressions(a, b):
    return [a, 7, a * b * b - 3 * a + 1, (a - 20) // b, (a - 20) % b, (a * b + 63) // 64 * 64, a, -b // 3]


def test_formulas_are_what_python_makes_of_the_numbers():
    formulas = Formulas([*expressions(A.expr, B.expr), Clamped(A.expr - 5, 9)], [A, B])
    for a in (0, 1, 6, 13, 19, 20, 21, 2**40):
        for b in (1, 2, 7, 64):
            assert formulas.evaluate([a, b])[:9].tolist() == [*expressions(a, b), min(max(a - 5, 1), 9)]


def test_a_divisor_of_zero_stops_nothing():
    assert Formulas([B.expr // A.expr], [A, B]).evaluate([0, 5])[0] == 5


def test_a_size_past_64_bits_is_a_memory_error():
    with pytest.raises(MemoryError, match="64 bits"):
        Formulas([A.expr * B.expr], [A, B]).evaluate([2**40, 2**40])


@pytest.mark.parametrize(("size", "launched"), [(0, 1), (1, 1), (3, 3), (9, 5)])
def test_a_kernel_gets_its_sizes_and_a_clamped_number_of_tasks(size, launched):
    code = replace(kernel(MARK, 2), tasks=A.expr, most_tasks=5)
    table = StepTable(
        [KernelCall(LoadedKernel(code), [(0, 0), (NUMBER, 2 * A.expr - 1)])], [80], 2, symbols=[A]
    )
    marks = np.zeros(10, np.int64)
    table.run_at([size], marks)
    assert marks.tolist() == [2 * size - 1] * launched + [0] * (10 - launched)


def test_an_executable_finds_sizes_or_takes_them_but_never_overruns_an_array():
    executable = Executable(compile_document(CASES["long map"].document())._plan)
    prepared, x = executable.prepare({}), np.zeros(5, np.float32)
    assert executable.run(prepared, [x])[0].tolist() == [1] * 5
    assert executable.run(prepared, [x], sizes=[5])[0].tolist() == [1] * 5
    for sizes, cause in [([6], "does not have the size"), ([-1], "out of range"), ([], "1 named sizes")]:
        with pytest.raises(ValueError, match=cause):
            executable.run(prepared, [x], sizes=sizes)


def test_a_released_output_serves_a_somewhat_larger_one_but_not_a_far_smaller_one():
    allocate, count = varying_allocator(DType.UINT8), 2 * MOST_SLACK * LARGE_BYTES
    block = allocate([count]).base.base._block
    assert allocate([count + 100]).base.base._block is block
    assert allocate([LARGE_BYTES]).base.base._block is not block
