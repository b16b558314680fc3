"""The limits on a server's jobs."""

import json
import os
import signal
from contextlib import closing

import pytest
from service_harness import PATIENCE_SECONDS, has_ended, small_graph, wait_until

from zyxc.compiler.ir.errors import ServiceError
from zyxc.compiler.plan_file import decode_plan
from zyxc.server.jobs import JobQueue
from zyxc.server.protocol import QueueFullError, status_of
from zyxc.server.service import Service
from zyxc.server.worker_process import JobLimits, WorkerProcess


def request(scale=2, budget=0):
    return json.dumps({"graph": small_graph(scale=scale), "options": {"budget": budget}}).encode()


@pytest.mark.parametrize(
    ("limits", "cause"), [(JobLimits(seconds=0), "0 s beyond"), (JobLimits(memory_bytes=1 << 20), "1 MiB")]
)
def test_a_job_past_a_limit_fails_with_that_limit_and_its_worker_ends(tmp_path, limits, cause):
    worker = WorkerProcess(tmp_path)
    with closing(Service(tmp_path, worker, limits=limits)) as service:
        outcome = service.compile(request()).outcome.result(PATIENCE_SECONDS)
        assert isinstance(outcome, ServiceError) and cause in str(outcome)
        assert has_ended(worker.pid)


def test_a_full_queue_takes_only_requests_that_share_a_job(tmp_path):
    worker = WorkerProcess(tmp_path)
    os.kill(worker.pid, signal.SIGSTOP)
    with closing(Service(tmp_path, worker, JobQueue(capacity=1))) as service:
        running = service.compile(request(scale=2, budget=1))
        wait_until(lambda: running.state == "running")
        waiting = service.compile(request(scale=3))
        assert service.compile(request(scale=2, budget=0)) is running
        assert service.compile(request(scale=3)) is waiting
        with pytest.raises(QueueFullError) as refusal:
            service.compile(request(scale=2, budget=2))
        assert status_of(refusal.value) == 429


def test_a_server_that_cannot_write_still_hands_out_its_plan(tmp_path):
    home = tmp_path / "a file"
    home.touch()
    with closing(Service(home, WorkerProcess(home))) as service:
        report = service.compile(request()).outcome.result(PATIENCE_SECONDS)
        assert decode_plan(service.plan_file(report["plan"]))[0].hash == report["hash"]
