"""What a server tells its operator of its plans, look-ups and jobs, on every database."""

import hashlib
import json
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from stored_plans import key_of, publish, real_plan, variant

import zyxc
from zyxc.compiler.ir.errors import ServiceError
from zyxc.compiler.plan.file import Recipe
from zyxc.compiler.target import Target
from zyxc.server.jobs import search_clock
from zyxc.server.jobs.admission import Admitted
from zyxc.server.jobs.queue import Job
from zyxc.server.jobs.runner import JobCancelledError
from zyxc.server.jobs.search_clock import SearchClock
from zyxc.server.protocol import AmbiguousIdError, ForbiddenError, NotFoundError
from zyxc.server.service import Caller, Service
from zyxc.server.store.copy import copy_store
from zyxc.server.store.inventory import labels
from zyxc.server.store.inventory.listing import PlanQuery
from zyxc.server.store.inventory.outline import PlanOutline
from zyxc.server.store.local import LocalStore
from zyxc.server.store.plan_store import PlanOrigin
from zyxc.server.store.schema import MIGRATIONS, migrate
from zyxc.server.store.sql import StoreError
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.team import TeamStore

A, B, C = map(key_of, "abc")


def service_on(store, *jobs):
    queue = Mock(submit=lambda key, budget, request: Job(key, budget))
    queue.find = {job.id: job for job in jobs}.get
    queue.open_jobs = lambda: [job for job in jobs if not job.outcome.done()]
    queue.finished_jobs = lambda: [job for job in jobs if job.outcome.done()]
    return Service(store, queue)


def credit(service, key, budget):
    before = service.stats()["saved_seconds"]
    service.look_up(key, budget)
    return service.stats()["saved_seconds"] - before


def test_each_request_is_one_look_up_whatever_its_token_and_its_route(store):
    publish(store, A)
    service, reader = service_on(store), Caller(may_write=False)
    service.look_up(A, 0, reader)
    for will_compile in (False, True):
        with pytest.raises(NotFoundError):
            service.look_up(B, 0, reader, will_compile)
    with pytest.raises(ForbiddenError):
        service.compile(Admitted(B, 0, b""), reader)
    service.compile(Admitted(C, 0, b""))
    stats = service.stats()
    assert [stats[name] for name in ("lookups", "hits", "misses", "read_only_misses")] == [4, 1, 3, 2]


def test_a_hit_is_credited_with_what_its_own_budget_would_have_waited(store):
    service = service_on(store)
    publish(store, A, budget=30, seconds=10.5, tuning_seconds=8)
    assert [credit(service, A, budget) for budget in (0, 3, 9, 30)] == [2.5, 5.5, 10.5, 10.5]
    publish(store, B, seconds=2)
    publish(store, B, "tuned", budget=30, is_timed=True, seconds=10.5, tuning_seconds=9)
    store.pin(B.id)
    assert [credit(service, B, budget) for budget in (0, 3, 60)] == [2, 4.5, 10.5]


def test_a_daemon_credits_its_hits_and_finds_its_plans_by_a_prefix(tmp_path):
    store = LocalStore(tmp_path)
    store.publish(A, stored := variant(A, budget=30), PlanOrigin(seconds=10.5, tuning_seconds=8))
    service = service_on(store)
    assert credit(service, replace(A, graph="aaa"), 3) == 5.5
    assert service.plan_file(A.id[:12]).data == stored.data


def test_a_searchs_clock_counts_as_tuning_what_a_budget_of_0_leaves_out(monkeypatch):
    def tuning_seconds(budget):
        monkeypatch.setattr(search_clock, "time", Mock(monotonic=iter(range(9999)).__next__))
        clock = SearchClock()
        monkeypatch.setattr("zyxc._plans.source.report_progress", clock.enter)
        zyxc.jit(lambda x: x * 7.25, budget=budget)(np.ones(37))
        clock.enter("done")
        return clock.tuning_seconds, clock.seconds

    (none, untimed), (tuning, timed) = tuning_seconds(0), tuning_seconds(0.05)
    assert none == 0 < tuning == timed - untimed


def test_any_prefix_that_fits_one_plan_names_it_and_one_that_fits_more_names_them(store):
    twin = replace(A, numerics="strict")
    for key in (A, twin, B, replace(B, graph="ab" * 32)):
        publish(store, key)
    service = service_on(store)
    assert service.pin(A.id[:12], True) == {"id": A.id, "pinned": True}
    assert service.versions(B.graph[:12])["id"] == B.id
    assert json.loads(service.look_up(replace(A, graph="aa"), 0).body)["plan"] == A.id
    with pytest.raises(AmbiguousIdError, match=f"2 plans.*{twin.id[:12]}"):
        service.plan_file(A.graph[:12])
    with pytest.raises(AmbiguousIdError, match="2 graphs"):
        service.look_up(replace(A, graph="a"), 0)
    for text in ("", "%", "_" * 64, "\0", f"{A.id}0"):
        with pytest.raises(NotFoundError):
            service.pin(text, True)


def test_plans_are_searched_by_every_word_as_text_and_sorted(store):
    gpu = replace(C, target=Target("cuda", "sm_90"))
    for key, label in ((A, "Straße 100%"), (B, "it's a_b!"), (gpu, "")):
        publish(store, key)
        store.labels.assign(key.id, label)
    store.count_hit(B)

    def listed(*query):
        found = "".join(plan.key.graph[0] for plan in store.plans(9, 0, PlanQuery(*query)))
        assert store.count_plans(PlanQuery(*query)) == len(found)
        return found

    searches = {"STRASSE": "a", "%": "a", "a_b!": "b", "1_0": "", "it's\0": "b", "' OR 1=1 --": "", "\\": ""}
    searches |= {
        "sm_90 subtract": "c",
        "sm_90 matmul": "",
        "float32[3, 5]": "bca",
        A.id[:12]: "a",
        "ccc": "c",
    }
    assert {words: listed(words) for words in searches} == searches
    assert listed(A.id[4:20]) == ""
    assert [listed("", "label", is_descending) for is_descending in (False, True)] == ["bac", "abc"]
    assert (listed("", "uses")[0], listed("", "target")[0], listed("", "last_used", False)) == (
        "b",
        "c",
        "acb",
    )


def test_a_plan_has_its_latest_writers_label_and_a_store_that_cannot_write_still_serves(store, monkeypatch):
    service = service_on(store)
    service.compile(Admitted(A, 0, b""), Caller(label="asked for"))
    publish(store, A)
    callers = [Caller(), Caller(False, "a reader's"), Caller(label="renamed"), Caller(label="")]
    for caller, label in zip(callers, ["asked for", "asked for", "renamed", None], strict=True):
        service.look_up(A, 0, caller)
        assert [plan.label for plan in store.plans(9)] == [label]
    monkeypatch.setattr(store.labels, "assign", Mock(side_effect=StoreError("the disk is full")))
    assert service.look_up(A, 0, Caller(label="lost")).digest == store.find(A, 0).digest


def test_a_label_goes_with_its_evicted_plan_or_some_time_after_its_failed_job(store, monkeypatch):
    store.max_bytes = 0
    for key in (A, B):
        store.labels.assign(key.id, "stored")
        publish(store, key)
    store.labels.assign(C.id, "failed")
    assert store.labels.of([A.id, B.id, C.id]) == {B.id: "stored", C.id: "failed"}
    monkeypatch.setattr(labels, "ORPHAN_SECONDS", -1)
    store.labels.assign(A.id, "new")
    assert store.labels.of([A.id, B.id, C.id]) == {A.id: "new", B.id: "stored"}


def test_a_store_from_before_outlines_gets_them_and_credits_no_more_than_it_knows(
    connect, open_store, tmp_path
):
    with closing(connect()) as engine, closing(SqliteEngine(tmp_path / "copy")) as other:
        migrate(engine, MIGRATIONS[:2])
        for key, data in ((A, variant(A).data), (B, b"damaged")):
            row = key.id, *key.parts.values()
            engine.execute("INSERT INTO plans VALUES (?, ?, ?, ?, ?, 8, 8, 10.5, 1, 7, 1, 1, 2, 0)", row)
            engine.execute(
                "INSERT INTO versions VALUES (?, 1, ?, 'code', 'measured', 1, ?, 1, ?)",
                (key.id, hashlib.sha256(variant(key).data).hexdigest(), len(data), data),
            )
        copy_store(engine, other)
    with closing(TeamStore(SqliteEngine(tmp_path / "copy"))) as copy:
        for store in (copy, open_store()):
            [plan] = store.plans(9, 0, PlanQuery("subtract"))
            assert (plan.key, plan.uses, plan.pinned, plan.outline) == (
                A,
                7,
                True,
                PlanOutline.of(real_plan()),
            )
            assert [credit(service_on(store), A, budget) for budget in (0, 8)] == [2.5, 10.5]
    assert store.count_plans(PlanQuery()) == 2


def test_an_outline_has_the_types_and_puts_the_heaviest_ops_first_even_within_a_loop():
    @zyxc.jit(budget=0, fallback=False)
    def power(w, x, steps):
        for _ in range(steps[0]):
            x = np.tanh(w @ x)
        return x

    power(np.ones((4, 4)), np.ones(4), np.array([3]))
    [plan] = (program._plan for program in power.programs)
    outline = PlanOutline.of(plan)
    assert outline.inputs.types == {"float64[4, 4]": 1, "float64[4]": 1, "int64[1]": 1}
    assert (outline.inputs.bytes, outline.outputs.types["float64[4]"]) == (168, 1)
    assert list(outline.ops)[:2] == ["loop", "matmul"] and outline.ops["tanh"] == 1
    assert PlanOutline.of(Recipe.of(real_plan())) == PlanOutline.of(real_plan())


def test_open_jobs_come_first_and_each_finished_one_says_how_and_when_it_ended(tmp_path):
    now = time.monotonic()
    jobs = [Job(A, 0, f"ab{number}0", now - 10) for number in range(5)]
    jobs[1].state = "running"
    outcomes = (
        {"cache": "miss", "miss_reason": "graph"},
        JobCancelledError("left"),
        ServiceError("it crashed"),
    )
    for job, outcome, seconds in zip(jobs[2:], outcomes, (1, 2, 3), strict=True):
        job.finished = job.created + seconds
        job.outcome.set_result(outcome)
    service = service_on(LocalStore(tmp_path), *jobs)
    listed = service.jobs(9)["jobs"]
    assert [job["state"] for job in listed] == ["running", "queued", "failed", "cancelled", "done"]
    assert [job["seconds"] for job in listed[2:]] == [3, 2, 1] and listed[0]["seconds"] >= 10
    [failed] = service.jobs(9, "failed")["jobs"]
    assert failed["failure"] == {"error": "ServiceError", "detail": "it crashed"}
    assert (service.jobs(0)["total"], service.job("ab3")) == (5, jobs[3])
    with pytest.raises(AmbiguousIdError, match="5 jobs"):
        service.job("ab")
