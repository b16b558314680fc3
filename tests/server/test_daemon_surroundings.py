"""Which clients share a daemon."""

import pytest
from service_harness import Shell, small_graph

from zyxc.server.daemon.launcher import socket_name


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


def test_a_client_is_served_by_a_daemon_that_sees_its_gpus(tmp_path):
    with Shell(tmp_path) as shell:
        shell.ok("daemon", "start", CUDA_VISIBLE_DEVICES="")
        shell.compile(small_graph(), "--target", "cpu", CUDA_VISIBLE_DEVICES="1")
        for devices, compiles in (("", 0), ("1", 1)):
            status = shell.ok("daemon", "status", CUDA_VISIBLE_DEVICES=devices)
            assert f"compiles {compiles}" in status and "1 daemon" in status
