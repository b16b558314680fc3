"""Two real servers and a real worker on one PostgreSQL, any of which may be killed in the middle of a job."""

import platform
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import httpx
import numpy as np
import psutil
import pytest
from browser_harness import assert_fits_and_follows_the_theme, headless_chromium
from playwright.sync_api import expect
from postgres_harness import PASSWORD, execute, silence
from service_harness import COMMAND, PATIENCE_SECONDS, Shell, has_ended, small_graph, wait_until

import zyxc

MAX_ATTEMPTS = 3
KEPT = 1.5
"""The scale of the graph whose plan is stored before any fault."""


class Member:
    """One `zyxc serve` or `zyxc worker`."""

    def __init__(self, folder, *args):
        folder.mkdir()
        self.log, environment = folder / "log", Shell(folder).environment
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*COMMAND, *args], cwd=folder, env=environment, stderr=log)

    @property
    def announcement(self):
        def read():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"(?:Serving|Working) on (\S+)\n", self.log.read_text())

        return wait_until(read)[1]

    def compiler(self):
        """The process in which it searches."""

        def find():
            with suppress(psutil.Error):
                children = psutil.Process(self.process.pid).children()
                return next(
                    (
                        child
                        for child in children
                        if any(word.endswith(".worker") for word in child.cmdline())
                    ),
                    None,
                )

        return wait_until(find)

    def end(self, how):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE_SECONDS)


class Fleet:
    """Starts a member when it is first needed, and again if a test has ended it."""

    def __init__(self, folder, database):
        self.folder, self.database, self.members, self.everyone = folder, database, {}, []
        self.http = httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False)

    def start(self, name):
        if name not in self.members or self.members[name].process.poll() is not None:
            command = ["worker"] if name == "worker" else ["serve", "--port", "0"]
            self.members[name] = Member(
                self.folder / str(len(self.everyone)), *command, "--database", self.database
            )
            self.everyone.append(self.members[name])
        return self.members[name]

    def worker(self):
        assert self.start("worker").announcement
        return self.members["worker"]

    def get(self, path, server="first", **query):
        return self.http.get(self.start(server).announcement + path, params=query)

    def compile(self, scale, server="first", wait=60, budget=0, target="cpu"):
        body = {"graph": small_graph(scale=scale), "targets": [target], "options": {"budget": budget}}
        return self.http.post(f"{self.start(server).announcement}/v1/compile?wait={wait}", json=body)

    def begin(self, scale, server="first"):
        """A job that the worker has taken, and its search's process, which is suspended."""
        (compiler := self.worker().compiler()).suspend()
        job = self.compile(scale, server, wait=0).json()["job"]
        wait_until(lambda: self.get(f"/v1/jobs/{job}").json()["progress"] == "starting the compiler")
        return job, compiler

    def outcome(self, job, server="first"):
        return self.get(f"/v1/jobs/{job}", server, wait=60)

    def assert_serves(self, answer, scale, server="first"):
        assert answer.status_code == 200, answer.text
        assert_computes(self.get(f"/v1/plans/{answer.json()['plan']}", server).content, scale)

    def close(self):
        self.http.close()
        for member in self.everyone:
            member.end(signal.SIGKILL)


def assert_computes(data, scale):
    """A server's plan knows its inputs by position only."""
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        program = zyxc.load(file.name)
    [y] = program(
        {f"input{n}": np.full((3, 5), value, np.float32) for n, value in enumerate((7, 4))}
    ).values()
    np.testing.assert_array_equal(abs(y), np.full((3, 5), 3 * scale))


@pytest.fixture(scope="module")
def shared_fleet(postgres, tmp_path_factory):
    with closing(Fleet(tmp_path_factory.mktemp("fleet"), postgres.new_database())) as fleet:
        for name in ("first", "second", "worker"):  # All at once, on an empty database.
            fleet.start(name)
        fleet.worker()
        kept = fleet.compile(KEPT).json()
        fleet.kept = kept["digest"]
        # Or its many hits would have an idle worker search on.
        fleet.http.put(f"{fleet.start('first').announcement}/v1/plans/{kept['plan']}/pin").raise_for_status()
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet
    kept = shared_fleet.compile(KEPT).json()
    assert (kept["cache"], kept["digest"]) == ("hit", shared_fleet.kept)
    assert not any(PASSWORD in member.log.read_text() for member in shared_fleet.everyone)


@contextmanager
def read_only(postgres, fleet):
    name = fleet.database.rpartition("/")[2]

    def switch(value):
        execute(postgres.url(), f"ALTER DATABASE {name} SET default_transaction_read_only = {value}")
        statement = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s"
        execute(postgres.url(), statement, name)

    switch("on")
    try:
        yield
    finally:
        switch("off")


def test_fifty_clients_of_two_servers_cause_one_search(fleet):
    servers = ["first", "second"] * 25
    (compiler := fleet.worker().compiler()).suspend()
    for server in servers[:2]:
        assert fleet.compile(KEPT, server).json()["cache"] == "hit"
    with ThreadPoolExecutor(50) as pool:
        [job] = set(pool.map(lambda server: fleet.compile(2, server, wait=0).json()["job"], servers))
        stats = fleet.get("/v1/stats", "second").json()
        compiler.resume()
        answers = list(pool.map(lambda server: fleet.outcome(job, server), servers))
    assert [each["id"] for each in stats["queue"]] == [job]
    assert fleet.worker().announcement in [each["hardware"] for each in stats["workers"]]
    [digest] = {answer.json()["digest"] for answer in answers}
    fleet.assert_serves(answers[0], 2, "second")
    searched = f"graph {answers[0].json()['hash'][:12]} compiled"
    assert wait_until(lambda: sum(each.log.read_text().count(searched) for each in fleet.everyone)) == 1
    assert fleet.compile(2, "second").json()["digest"] == digest


@pytest.mark.parametrize("id", ["0" * 32, "%00", "x"])
def test_an_unknown_job_is_not_found(fleet, id):
    assert fleet.get(f"/v1/jobs/{id}").status_code == 404


def test_a_damaged_plan_is_never_served_and_is_made_again(fleet):
    fleet.worker()
    plan = fleet.compile(3).json()["plan"]
    damage = "UPDATE versions SET data = set_byte(data, 99, get_byte(data, 99) # 1) WHERE plan = %s"
    execute(fleet.database, damage, plan)
    assert fleet.get(f"/v1/plans/{plan}", "second").status_code == 404
    answer = fleet.compile(3, "second")
    assert answer.json()["miss_reason"] == "file"
    fleet.assert_serves(answer, 3, "second")


def test_a_full_disk_fails_the_job_with_that_cause(fleet):
    fleet.worker()
    execute(
        fleet.database,
        """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON versions EXECUTE FUNCTION refuse()""",
    )
    try:
        answer = fleet.compile(4)
    finally:
        execute(fleet.database, "DROP FUNCTION refuse CASCADE")
    assert answer.status_code == 503 and "No space left" in answer.json()["detail"]
    fleet.assert_serves(fleet.compile(4), 4)


def test_a_job_that_always_crashes_fails_with_its_cause(fleet):
    job, compiler = fleet.begin(5)
    for _ in range(MAX_ATTEMPTS - 1):
        compiler.kill()
        wait_until(lambda old=compiler: not old.is_running())
        compiler = fleet.worker().compiler()
    compiler.kill()
    answer = fleet.outcome(job, "second")
    assert answer.status_code == 500 and re.search(f"{MAX_ATTEMPTS} times.*signal 9", answer.json()["detail"])
    fleet.assert_serves(fleet.compile(5), 5)


def test_any_servers_dashboard_shows_the_fleets_jobs_and_a_two_device_plan(fleet):
    fleet.worker()
    url = f"{fleet.start('first').announcement}/v1/compile"
    for label, targets in {"doomed": ["cuda:sm_999"], "Zwei Geräte": ["cpu", "cuda:sm_90"]}.items():
        body = {"graph": small_graph(), "targets": targets, "options": {"budget": 0}}
        report = fleet.http.post(url, params={"wait": 60, "label": label}, json=body).json()
    with headless_chromium() as browser:
        page = browser.new_page(base_url=fleet.start("second").announcement)
        page.goto("/#list?search=GERÄTE")
        done, failed = (page.locator("#jobs tbody tr").nth(n).locator("td") for n in range(2))
        expect(done).to_contain_text(["done", f"Zwei Geräte{report['plan'][:12]}", "compiled"])
        expect(failed).to_contain_text(["failed", "doomed", "no architecture sm_999"])
        assert "sm_999" in fleet.outcome(failed.locator("code").last.inner_text()).json()["detail"]
        expect(page.locator("#workers")).to_contain_text(fleet.worker().announcement)
        expect(page.locator("#plans td.target")).to_have_text([re.compile("^cpu:.* and cuda:sm_90$")])
        assert_fits_and_follows_the_theme(page, page.locator(".label").first)
        page.goto(f"/#plan/{report['plan'][:12]}")
        expect(page.frame_locator("iframe").locator("body")).to_contain_text(report["target"])


def test_a_killed_servers_job_is_answered_by_another(fleet):
    job, compiler = fleet.begin(6, "second")
    fleet.start("second").end(signal.SIGKILL)
    compiler.resume()
    fleet.assert_serves(fleet.outcome(job), 6)


def test_a_killed_workers_job_is_retried(fleet):
    job, compiler = fleet.begin(7)
    fleet.worker().end(signal.SIGKILL)
    wait_until(lambda: has_ended(compiler.pid))
    [(consumer,)] = execute(fleet.database, "SELECT taker FROM jobs WHERE id = %s", job)
    silence(fleet.database, consumer)
    fleet.assert_serves(fleet.outcome(job), 7)


def test_with_no_worker_a_plan_is_estimated_until_one_of_its_hardware_joins(fleet, tmp_path, monkeypatch):
    job, compiler = fleet.begin(8)
    assert fleet.worker().end(signal.SIGTERM) == 0 and has_ended(compiler.pid)
    fleet.assert_serves(fleet.outcome(job), 8)
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))

    def costs():
        program = zyxc.compile(small_graph(scale=9), server=fleet.start("first").announcement, budget=0.2)
        a, b = np.random.default_rng(0).integers(99, size=(2, 3, 5)).astype(np.float32)
        np.testing.assert_array_equal(program({"a": a, "b": b})["y"], (a - b) * 9)
        return program.report["cache"], {kernel["cost"] for kernel in program.report["kernels"]}

    assert [costs(), costs()] == [("miss", {"estimated"}), ("hit", {"estimated"})]
    fleet.worker()
    wait_until(lambda: execute(fleet.database, "SELECT 1 FROM versions WHERE cost = 'measured'"))
    assert costs() == ("hit", {"measured"})


def test_a_worker_of_other_hardware_gives_an_estimate(fleet):
    fleet.worker()
    other = "cpu:aarch64" if platform.machine() == "x86_64" else "cpu:x86-64-v3"
    report = fleet.compile(10, budget=0.2, target=other).json()
    assert {kernel["cost"] for kernel in report["kernels"]} == {"estimated"}


def test_a_database_that_cannot_write_still_serves_and_its_job_goes_on_afterwards(fleet, postgres):
    job, compiler = fleet.begin(11)
    with read_only(postgres, fleet):
        compiler.resume()
        wait_until(lambda: re.search("failed: .*read-only", fleet.worker().log.read_text()))
        assert fleet.compile(KEPT).json()["cache"] == "hit"
        refusal = fleet.compile(12)
        assert refusal.status_code == 503 and "read-only" in refusal.json()["detail"]
    fleet.assert_serves(fleet.outcome(job), 11)


def test_a_killed_database_loses_nothing_and_everybody_finds_it_again(fleet, postgres):
    job, compiler = fleet.begin(13)
    postgres.kill()
    try:
        compiler.resume()
        refusal = fleet.compile(14)
    finally:
        postgres.start()
    assert refusal.status_code == 503 and "database" in refusal.json()["detail"]
    answer = fleet.outcome(job)
    fleet.assert_serves(answer, 13)
    searched = f"graph {fleet.compile(14).json()['hash'][:12]} compiled"
    wait_until(lambda: searched in fleet.members["worker"].log.read_text())
