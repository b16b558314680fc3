"""The daemon's life, through the real command."""

import json
import os
import re
import shutil
import signal
import stat
import sys

import pytest
from command_line import command, run_command
from service_harness import Shell, change_rules, copy_of_zyxc, has_ended, small_graph, wait_until

import zyxc


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        yield shell


def start_stalled_compile(shell):
    """A client whose job stays open, since the worker is suspended."""
    shell.ok("daemon", "start")
    stats = shell.stats()
    os.kill(stats["worker_pid"], signal.SIGSTOP)
    client = shell.start("compile", shell.write(small_graph()), "--budget", 0, "--json")
    wait_until(lambda: shell.stats()["compiles"] > stats["compiles"])
    return client, stats


def test_start_status_and_stop(shell):
    assert "not running" in shell.ok("daemon", "status")
    shell.ok("daemon", "start")
    stats = shell.stats()
    assert f"pid {stats['pid']}" in shell.ok("daemon", "status")
    assert os.getsid(stats["pid"]) != os.getsid(0)
    [address] = shell.sockets()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (address, address.parent)] == [0o600, 0o700]

    assert "has stopped" in shell.ok("daemon", "stop")
    assert has_ended(stats["pid"]) and has_ended(stats["worker_pid"])
    assert not address.exists()
    assert "not running" in shell.ok("daemon", "stop")


def test_clients_that_start_together_share_one_daemon_and_one_search(shell):
    name = shell.write(small_graph())
    clients = [shell.start("compile", name, "--budget", 0, "--json") for _ in range(4)]
    results = [shell.finish(client) for client in clients]
    assert [result.returncode for result in results] == [0] * 4
    assert not any("this process" in result.stderr for result in results)
    assert shell.stats()["compiles"] == 1


def test_modules_in_the_working_directory_do_not_reach_the_daemon(shell):
    for module in ("numpy", "fastapi", "egglog"):
        (shell.folder / f"{module}.py").write_text("raise SystemExit('the wrong module')")
    shell.compile(small_graph())
    assert shell.stats()["compiles"] == 1


def test_a_killed_worker_is_replaced_and_its_job_tried_again(shell):
    client, before = start_stalled_compile(shell)
    os.kill(before["worker_pid"], signal.SIGKILL)
    assert json.loads(shell.finish(client).stdout)["cache"] == "miss"

    os.kill(idle_worker := shell.stats()["worker_pid"], signal.SIGKILL)
    wait_until(lambda: has_ended(idle_worker))
    assert shell.compile(small_graph(scale=3))["cache"] == "miss"
    after = shell.stats()
    assert (after["pid"], after["failures"]) == (before["pid"], 0)


def test_a_killed_daemon_takes_its_worker_along_and_its_client_starts_another(shell):
    shell.compile(small_graph(scale=3))  # A worker that is suspended while it starts cannot ask to be ended.
    client, before = start_stalled_compile(shell)
    os.kill(before["pid"], signal.SIGKILL)
    if sys.platform != "linux":  # Elsewhere it has to notice for itself.
        os.kill(before["worker_pid"], signal.SIGCONT)
    result = shell.finish(client)
    assert json.loads(result.stdout)["cache"] == "miss"
    assert shell.stats()["pid"] != before["pid"]
    wait_until(lambda: has_ended(before["worker_pid"]))


def test_ctrl_c_ends_the_client_quietly_and_the_job_goes_on(shell):
    client, stats = start_stalled_compile(shell)
    client.send_signal(signal.SIGINT)
    result = shell.finish(client)
    assert result.returncode == 130
    assert "Traceback" not in result.stderr

    os.kill(stats["worker_pid"], signal.SIGCONT)
    wait_until(lambda: shell.stats()["jobs"] == 0)
    assert shell.compile(small_graph())["cache"] == "hit"


def test_a_job_that_nobody_waits_for_gives_way_to_one_that_somebody_does_and_the_status_lists_each(
    shell, monkeypatch
):
    client, stats = start_stalled_compile(shell)
    client.send_signal(signal.SIGINT)
    shell.finish(client)
    assert shell.compile(small_graph(scale=3))["cache"] == "miss"
    after = shell.stats()
    assert (after["pid"], after["jobs"], after["failures"]) == (stats["pid"], 0, 0)
    assert has_ended(stats["worker_pid"])
    monkeypatch.setenv("ZYXC_HOME", str(shell.home))
    monkeypatch.delenv("ZYXC_SERVER")
    refusal = run_command(
        "compile", shell.folder / "graph.json", "--target", "cuda:sm_999", "--label", "doomed"
    )
    assert refusal.returncode == 2
    jobs = r"doomed +failed +[\d.]+ s .*sm_999\n.* done .*a new graph.*\n.* cancelled "
    assert re.search(f"(?s:lookups 3, hits 0.*){jobs}", command("daemon", "status").stdout)


def test_a_long_home_gets_a_private_socket_and_its_daemon_leaves_with_it(tmp_path):
    with Shell(tmp_path, tmp_path / ("long" * 40)) as shell:
        shell.compile(small_graph())
        stats, [address] = shell.stats(), shell.sockets()
        assert stats["compiles"] == 1
        assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700
        shutil.rmtree(shell.home)
        wait_until(lambda: has_ended(stats["pid"]))
        assert not address.parent.exists()


def test_without_a_daemon_the_client_compiles_and_says_so_once(shell, monkeypatch, caplog):
    shell.home.mkdir()
    (shell.home / "daemon").write_text("in the way")
    monkeypatch.setenv("ZYXC_HOME", str(shell.home))
    monkeypatch.delenv("ZYXC_SERVER")
    reports = [zyxc.compile(small_graph(scale=scale), budget=0).report for scale in (2, 3, 2)]
    assert [report["cache"] for report in reports] == ["miss", "miss", "hit"]
    assert caplog.text.count("compiling in this process") == 1


def test_changed_rules_get_a_daemon_and_a_plan_of_their_own(shell):
    site = copy_of_zyxc(shell.folder)
    changed = {"PYTHONPATH": str(site)}

    assert shell.compile(small_graph())["cache"] == "miss"
    assert shell.compile(small_graph(), **changed)["cache"] == "hit"
    change_rules(site)
    report = shell.compile(small_graph(), **changed)
    assert (report["cache"], report["miss_reason"]) == ("miss", "compiler")
    assert len(shell.sockets()) == 2
    shell.ok("daemon", "stop")
    assert shell.sockets() == []


def test_a_client_is_served_by_a_daemon_that_sees_its_gpus(tmp_path):
    with Shell(tmp_path) as shell:
        shell.ok("daemon", "start", CUDA_VISIBLE_DEVICES="")
        shell.compile(small_graph(), "--target", "cpu", CUDA_VISIBLE_DEVICES="1")
        for devices, compiles in (("", 0), ("1", 1)):
            status = shell.ok("daemon", "status", CUDA_VISIBLE_DEVICES=devices)
            assert f"compiles {compiles}" in status and "1 daemon" in status
