"""Keeps every test away from the user's own cache and daemon, and sets how those for CUDA run."""

import pytest

from bench.gpu.schedules import favouring
from zyxc.compiler.ir.errors import DeviceError
from zyxc.runtime.gpu import current_gpu


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZYXC_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("ZYXC_SERVER", "embedded")
        for name in ("TOKEN", "CA_FILE", "REQUIRE_SERVER", "CACHE_SIZE", "THREADS", "EAGER", "LOG"):
            patch.delenv(f"ZYXC_{name}", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def cuda_schedule(request):
    with favouring(request.config.getoption("--cuda-schedule")):
        yield


@pytest.fixture(scope="session")
def postgres():
    from postgres_harness import Cluster  # Here, so that the other tests run without the extra `team`.

    with Cluster() as cluster:
        yield cluster


def pytest_addoption(parser):
    parser.addoption(
        "--cuda-schedule", type=int, default=0, metavar="N", help="give each CUDA kernel its Nth schedule"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            current_gpu()
        except DeviceError as error:
            pytest.skip(str(error))
