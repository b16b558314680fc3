"""When a signal may stop a stage."""

import numpy as np
import pytest
from hand_plans import kernel
from signals import sending

from zyxc.runtime.native.loader import LoadedKernel
from zyxc.runtime.native.steps import KernelCall, StepTable


def test_a_stage_that_has_begun_to_write_in_place_writes_everything():
    pause = kernel("call i32 @usleep(i32 50000)", 0, chunk=8, declarations="declare i32 @usleep(i32)")
    mark = LoadedKernel(kernel("store i8 1, ptr %a0", 1))
    launches = [KernelCall(mark, [(0, 0)]), KernelCall(LoadedKernel(pause), []), KernelCall(mark, [(0, 1)])]
    marks = np.zeros(2, np.uint8)
    with sending(after=0.02), pytest.raises(KeyboardInterrupt):
        StepTable(launches, [2], 1, in_place={0}).run(marks)
    assert marks.tolist() == [1, 1]
