"""What every test shares: a home apart from the user's, the options for CUDA, and settings that save time."""

import ctypes
import gc
import os
import sys

import pytest

from bench.gpu.schedules import favouring
from zyxc.compiler.ir.errors import DeviceError
from zyxc.runtime.cuda.device import current_gpu

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZYXC_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("ZYXC_SERVER", "embedded")
        patch.delenv("ZYXC_LABEL", raising=False)
        for name in ("TOKEN", "CA_FILE", "REQUIRE_SERVER", "CACHE_SIZE", "TARGET", "THREADS", "EAGER", "LOG"):
            patch.delenv(f"ZYXC_{name}", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def quiet_machine():
    """Other processes of tests keep the machine busy, and timings would then not be stored."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zyxc.runtime.profiling.cpu.waited_seconds", float)
        yield


@pytest.fixture(scope="session", autouse=True)
def cuda_schedule(request):
    with favouring(request.config.getoption("--cuda-schedule")):
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each full collection would walk all that earlier modules imported and cached: PyTorch, JAX and more."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def postgres():
    from postgres_harness import Cluster  # Here, so that the other tests run without the extra `team`.

    with Cluster() as cluster:
        yield cluster


def pytest_addoption(parser):
    parser.addoption(
        "--cuda-schedule", type=int, default=0, metavar="N", help="give each CUDA kernel its Nth schedule"
    )


def pytest_configure(config):
    gc.set_threshold(10_000)  # Compiles make many objects and few cycles.
    if sys.platform == "linux":
        # Otherwise a tenth of the time goes to pages that are given back to the system and zeroed again.
        for option, nbytes in ((M_TRIM_THRESHOLD, 512 << 20), (M_MMAP_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(option, nbytes)
    # Beside another process of tests, the peers' and egglog's pools would only spin on a core that it needs.
    if config.getoption("numprocesses", None):
        os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            current_gpu()
        except DeviceError as error:
            pytest.skip(str(error))
