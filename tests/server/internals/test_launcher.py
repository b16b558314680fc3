"""Which clients share a daemon, and how the launcher starts one."""

import pytest
from service_harness import Shell, wait_until

from zyxc.server.daemon.launcher import ensure_daemon, socket_name, socket_path


@pytest.mark.parametrize(
    "name",
    [
        "CUDA_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
        "NVIDIA_TF32_OVERRIDE",
        "LD_LIBRARY_PATH",
        "ZYXC_CACHE_SIZE",
    ],
)
def test_a_setting_that_changes_what_a_daemon_does_gets_another_daemon(monkeypatch, name):
    monkeypatch.delenv(name, raising=False)
    names = {socket_name()}
    for value in ("", "0", "1"):
        monkeypatch.setenv(name, value)
        names.add(socket_name())
    assert len(names) == 4


def test_other_settings_share_a_daemon(monkeypatch):
    before = socket_name()
    for name in ("PWD", "TERM", "ZYXC_THREADS", "ZYXC_TOKEN", "ZYXC_LOG"):
        monkeypatch.setenv(name, "1")
    assert socket_name() == before


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell


def test_the_daemon_leaves_when_idle(shell):
    address = ensure_daemon(shell.home, idle_seconds=0.1)
    wait_until(lambda: not address.exists())
    assert wait_until(lambda: "stopped" in (shell.home / "daemon" / "log").read_text())


def test_a_socket_folder_that_others_can_enter_is_not_used(shell):
    folder = socket_path(shell.home).parent
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="only this user"):
        ensure_daemon(shell.home)
    folder.rmdir()
