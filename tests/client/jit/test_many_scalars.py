"""Private scalars cost a call nothing each, since they lie together in the prepared memory."""

import numpy as np


def test_private_scalars_of_any_dtype_take_no_buffer_of_their_own(jit, agrees):
    def unrolled(x, counts):
        for step in range(20):
            x = x * (1 - 1 / (step + 3)) + np.float64(1 / (step + 7))
            counts = counts ^ np.int8(step + 50)
        return x, counts

    jitted = jit(unrolled)
    agrees(jitted, np.ones(8, np.float32), np.arange(3, dtype=np.int8))
    [program] = jitted.programs
    assert len(program._plan.inputs) > 30
    # The workspace, the constants, the prepared memory, two inputs and two outputs.
    assert program._load()._call._words[0] <= 7
