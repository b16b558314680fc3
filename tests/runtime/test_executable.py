"""Running a plan: its spaces, checks and memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hand_plans import at, checked_plan, copy_plan, elementwise, floats, layer_plan, make_plan, sum_plan

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadIndexError, BadValueError, DeviceError, Error
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.plan import Check, Stage, Step
from zyxc.runtime.executable import Executable
from zyxc.runtime.memory import IDLE_BLOCKS, output_allocator

LARGE = 1 << 15


def run(plan, *inputs):
    executable = Executable(plan)
    return executable.run(executable.prepare({}), inputs)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_each_set_of_weights_keeps_its_own_prepared_memory():
    executable = Executable(layer_plan(7, 33))
    x, b, *weights = normal(0, 4, 7, 33)
    prepared = [executable.prepare({1: w, 2: b}) for w in weights]
    for w, memory in zip(weights, prepared, strict=True):
        np.testing.assert_array_equal(executable.run(memory, [x, w, b])[0], x * (w * w) + b)


def test_the_prepare_stage_pauses_after_a_large_weight_and_keeps_its_arena():
    count = 1 << 20
    add = elementwise("fadd float %x0, %x1", 2, tasks=16, chunk=count // 16)
    first, second, output = at("input", 0), at("input", 1), at("output")
    plan = make_plan([floats(count)] * 2, [floats(count)], [add], [(0, at("prepared"), first, output)])
    steps = Step(0, (first, first, at("arena"))), Step(0, (at("arena"), second, at("prepared")))
    executable = Executable(replace(plan, prepare=Stage(steps, 4 * count), prepared_bytes=4 * count))
    a, b = normal(4, 2, count)
    # Spoiling the first weight changes nothing, and setting the second shows that it is read only afterwards.
    weights, heard = {0: a.copy(), 1: np.zeros_like(b)}, []

    def was_read(array):
        heard.append(id(array))
        weights[0][:], weights[1][:] = 0, b

    prepared = executable.prepare(weights, was_read)
    assert heard == [id(weights[0]), id(weights[1])]
    np.testing.assert_array_equal(executable.run(prepared, [a, b])[0], a + a + b + a)


def test_constants_are_read_at_their_offset():
    constants = np.arange(24, dtype=np.float32)
    code = elementwise("fadd float %x0, %x1", 2, chunk=8)
    step = (0, at("input"), at("constant", offset=64), at("output"))
    plan = make_plan([floats(8)], [floats(8)], [code], [step], constants=constants.tobytes())
    np.testing.assert_array_equal(run(plan, np.ones(8, np.float32))[0], constants[16:] + 1)


def test_kernels_can_call_the_c_library():
    declaration = "declare float @fmodf(float, float)"
    code = elementwise("call float @fmodf(float %x0, float %x1)", 2, chunk=9, declarations=declaration)
    x, y = normal(1, 2, 9)
    np.testing.assert_array_equal(run(replace(sum_plan(1, 9), kernels=(code,)), x, y)[0], np.fmod(x, y))


@pytest.mark.parametrize("binary", [None, b"not an object file"])
def test_code_that_cannot_be_linked_is_a_device_error(binary):
    code = elementwise("call float @absent(float %x0)", 1, declarations="declare float @absent(float)")
    with pytest.raises(DeviceError, match="cannot load"):
        Executable(replace(sum_plan(1, 1), kernels=(replace(code, binary=binary or code.binary),)))


def test_kernels_of_one_name_stay_apart_and_outlive_each_other():
    plan = sum_plan(1, 4)
    adder = Executable(plan)
    multiplier = Executable(replace(plan, kernels=(elementwise("fmul float %x0, %x1", 2, chunk=4),)))
    x = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(adder.run(adder.prepare({}), [x, x])[0], x + x)
    del adder
    gc.collect()
    np.testing.assert_array_equal(multiplier.run(multiplier.prepare({}), [x, x])[0], x * x)


def test_an_empty_output_needs_no_kernel():
    [output] = run(make_plan([floats(0)], [floats(2, 0)], [], []), np.ones(0, np.float32))
    assert (output.shape, output.dtype) == ((2, 0), np.float32)


def test_a_step_of_no_tasks_is_not_launched():
    plan = copy_plan(floats(4))
    plan = replace(
        plan, kernels=(*plan.kernels, replace(elementwise("add i8 %x0, 1", 1, element="i8"), tasks=0))
    )
    steps = (*plan.call.steps, plan.call.steps[0]._replace(kernel=1))
    np.testing.assert_array_equal(run(replace(plan, call=Stage(steps)), np.ones(4, np.float32))[0], 1)


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("length", [3, 1 << 16])
def test_outputs_of_every_dtype_are_writable_and_separate(dtype, length):
    x = (np.arange(length) % 2).astype(dtype.numpy)
    first, second = run(copy_plan(TensorType(dtype, (length,)), copies=2), x)
    assert first.dtype == x.dtype
    first[:] = 0
    assert second.tobytes() == x.tobytes() != first.tobytes()


@pytest.mark.parametrize(
    "inputs", [[np.ones(4, np.float32)], [np.ones(3, np.float32)] * 2, [np.ones(8, np.float32)[::2]] * 2]
)
def test_arrays_that_kernels_would_overrun_are_refused(inputs):
    with pytest.raises(ValueError, match=r"takes 2 inputs|size|contiguous"):
        run(sum_plan(1, 4), *inputs)


@pytest.mark.parametrize(("scalar", "index"), [(6, 3), (7, -4), (2**64 - 1, -(2**63))])
def test_a_failed_index_check_names_the_index(scalar, index):
    with pytest.raises(BadIndexError, match=f"^index {index} is out of range for an axis of size 3"):
        run(checked_plan(Check("index", 0, 3)), np.array(scalar, np.uint64))


@pytest.mark.parametrize("scalar", [0, 4, 5])
def test_a_passed_check_is_not_among_the_outputs(scalar):
    assert run(checked_plan(Check("index", 0, 3)), np.array(scalar, np.uint64)) == [scalar]


def test_a_negative_exponent_is_refused():
    with pytest.raises(BadValueError, match="negative integer powers"):
        run(checked_plan(Check("exponent", 0)), np.array(1, np.uint64))


@pytest.mark.parametrize("count", [2**60, 2**70])
@pytest.mark.parametrize("space", ["output", "arena", "prepared"])
def test_too_little_memory_is_a_memory_error(space, count):
    plan = make_plan(
        [], [floats(count)] * (space == "output"), [], [], arena_bytes=count * (space == "arena")
    )
    with pytest.raises(Error, match="out of memory") as caught:
        run(replace(plan, prepared_bytes=count * (space == "prepared")))
    assert isinstance(caught.value, MemoryError)


@pytest.mark.parametrize(
    "hold", [lambda y: y, lambda y: y[5:][::2], lambda y: y.view(np.int32), memoryview, np.from_dlpack]
)
def test_a_later_call_never_changes_an_output_still_held(hold):
    executable = Executable(sum_plan(4, LARGE))
    prepared = executable.prepare({})
    x = normal(2, 4 * LARGE)
    held = hold(executable.run(prepared, [x, x])[0])
    for _ in range(4):
        executable.run(prepared, [x, -x])
    assert held.tobytes() == hold(x + x).tobytes()


def test_released_large_outputs_are_recycled_up_to_a_bound():
    allocate = output_allocator(floats(LARGE))
    arrays = [allocate() for _ in range(IDLE_BLOCKS + 3)]
    addresses = [array.ctypes.data for array in arrays]
    assert all(address % 64 == 0 for address in addresses)
    blocks = [weakref.ref(array.base.base._block) for array in arrays]
    del arrays
    assert sum(block() is not None for block in blocks) == IDLE_BLOCKS
    assert allocate().ctypes.data in addresses


def test_many_threads_can_call_at_once():
    executable = Executable(layer_plan(16, 1024))
    w, b = normal(3, 2, 16, 1024)
    prepared = executable.prepare({1: w, 2: b})

    def calls_are_right(seed):
        x = normal(seed, 16, 1024)
        expected = x * (w * w) + b
        return all(np.array_equal(executable.run(prepared, [x, w, b])[0], expected) for _ in range(100))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(calls_are_right, range(8)))


def test_subnormals_survive_in_kernels_and_afterwards():
    plan = replace(sum_plan(64, 1024), kernels=(elementwise("fmul float %x0, %x1", 2, 64, 1024),))
    x, y = np.full(1 << 16, 0.1875, np.float32), np.full(1 << 16, 2.0**-124, np.float32)
    bits_of_the_product = 3 << 21
    assert (run(plan, x, y)[0].view(np.uint32) == bits_of_the_product).all()
    assert ((x * y).view(np.uint32) == bits_of_the_product).all()
