"""Gives this machine an emulated GPU, for tests that use zyxc as its users do."""

from contextlib import contextmanager

from compiling import without_nvrtc

from zyxc.runtime.cuda.device import emulating


@contextmanager
def machine_with(gpu):
    with emulating(gpu), without_nvrtc():
        yield gpu
