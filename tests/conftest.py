"""Keeps every test away from the user's own cache and daemon."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZYXC_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("ZYXC_SERVER", "embedded")
        for name in ("ZYXC_TOKEN", "ZYXC_THREADS", "ZYXC_EAGER", "ZYXC_LOG"):
            patch.delenv(name, raising=False)
        yield
