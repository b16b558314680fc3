"""A team's store, on every database."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from stored_plans import codes, key_of, publish, variant

from zyxc.compiler.ir.errors import BadValueError, ServiceError
from zyxc.compiler.profiler import Timing
from zyxc.server.jobs import background_tuner
from zyxc.server.jobs.background_tuner import BackgroundTuner, TuningPolicy
from zyxc.server.jobs.hardware import this_machine
from zyxc.server.jobs.runner import JobCancelledError
from zyxc.server.protocol import NotFoundError, read_request
from zyxc.server.store import usage
from zyxc.server.store.plan_store import PlanOrigin
from zyxc.server.store.schema import MIGRATIONS, migrate
from zyxc.server.store.sql import StoreError


@pytest.fixture
def key():
    return key_of("a")


def stored_graphs(store):
    return {listing.key.graph[0] for listing in store.plans(99)}


def use(store, key, times=1):
    for _ in range(times):
        store.count_hit(key)
    store.usage.flush()


def test_a_plan_serves_budgets_up_to_its_own_on_every_server(store, open_store, key):
    data = publish(store, key, budget=3).data
    other = open_store()
    assert other.find(key, 3)[:2] == other.read(key.id)[:2] == (hashlib.sha256(data).hexdigest(), data)
    assert other.find(key, 3.5) is None
    strict, unknown = replace(key, numerics="strict"), key_of("b")
    assert [other.miss_reason(each, 4) for each in (key, strict, unknown)] == ["budget", "numerics", "graph"]


@pytest.mark.parametrize("id", ["0" * 64, "\0", "' OR 1 = 1 --"])
def test_an_unknown_plan_is_not_found(store, key, id):
    publish(store, key)
    assert store.read(id) is None
    for action in (store.versions, store.pin, store.roll_back):
        with pytest.raises(NotFoundError):
            action(id)


def test_a_plan_keeps_its_predecessor_and_a_newer_report_is_no_new_version(store, key):
    for budget, code in enumerate(["first", "second", "third"]):
        publish(store, key, code, budget)
    publish(store, key, "third", 9, is_timed=True)
    assert codes(store, key) == ["third", "second"]
    assert [version[:2] for version in store.versions(key.id)] == [(3, "measured"), (2, "estimated")]


def test_a_plan_that_did_not_race_the_present_version_is_dropped(store, key):
    publish(store, key)
    raced = store.find(key, 0).digest
    publish(store, key, "second", 1, is_timed=True)
    store.publish(key, variant(key, "late", 2), PlanOrigin(raced, is_timed=True))
    assert codes(store, key) == ["second", "first"]


def test_an_estimate_never_replaces_a_measured_plan(store, key):
    publish(store, key, budget=1, is_timed=True)
    publish(store, key, "guess", budget=9)
    assert codes(store, key) == ["first"] and store.find(key, 9)


def test_a_pinned_plan_is_not_replaced_and_serves_any_budget(store, key):
    publish(store, key)
    store.pin(key.id)
    publish(store, key, "second", 1, is_timed=True)
    assert codes(store, key) == ["first"] and store.find(key, 99)
    store.pin(key.id, False)
    assert store.find(key, 99) is None
    publish(store, key, "second", 1, is_timed=True)
    assert codes(store, key) == ["second", "first"]


def test_a_version_that_was_rolled_back_does_not_come_back(store, key):
    first = publish(store, key)
    publish(store, key, "second", 1, is_timed=True)
    store.roll_back(key.id)
    assert store.find(key, 1).data == first.data
    with pytest.raises(BadValueError, match="no earlier version"):
        store.roll_back(key.id)
    publish(store, key, "second", 2, is_timed=True)
    assert codes(store, key) == ["first"] and store.find(key, 2)
    publish(store, key, "third", 3, is_timed=True)
    assert [version.version for version in store.versions(key.id)] == [3, 1]


def test_the_cap_evicts_the_least_recently_used_and_never_a_pinned_plan(open_store, key):
    store = open_store(max_bytes=3 * len(variant(key).data))
    for name in "abc":
        publish(store, key_of(name))
    store.pin(key.id)
    store.count_hit(key_of("b"))
    publish(store, key_of("d"))
    assert stored_graphs(store) == set("abd") and store.read(key_of("c").id) is None
    publish(open_store(max_bytes=1), key_of("e"))
    assert stored_graphs(store) == set("ae")


def test_a_plan_that_somebody_has_just_waited_for_is_not_the_first_to_go(open_store, key):
    store = open_store(max_bytes=3 * len(variant(key).data) + 100)
    for name in "abc":
        publish(store, key_of(name))
    publish(store, key_of("a"), budget=1, is_timed=True, seconds=1)
    publish(store, key_of("d"))
    assert stored_graphs(store) == set("acd")


def test_pins_history_uses_and_time_saved_outlast_the_server(open_store, key):
    store = open_store()
    publish(store, key, seconds=2.5)
    second = publish(store, key, "second", 1, is_timed=True)
    publish(store, key_of("b"))
    store.pin(key.id)
    for _ in range(4):
        store.count_hit(key)
    store.close()
    store = open_store()
    [listing], [other] = store.plans(1), store.plans(9, offset=1)
    assert (listing.key, listing.version, listing.uses, listing.pinned) == (key, 2, 4, True)
    assert (listing.bytes, other.key, codes(store, key)) == (
        len(second.data),
        key_of("b"),
        ["second", "first"],
    )
    assert store.counts() == {"hits": 4, "saved_seconds": 10}


def test_a_hit_reads_no_file_and_writes_nothing(open_store, key, monkeypatch):
    monkeypatch.setattr(usage, "FLUSH_SECONDS", 999)
    store = open_store()
    publish(store, key)
    file, statements, execute = store.find(key, 0), [], store.engine.execute
    with monkeypatch.context() as patch:
        patch.setattr(store.engine, "execute", lambda *given: statements.append(given[0]) or execute(*given))
        patch.setattr(store.engine, "transaction", None)
        assert store.find(key, 0) is file
        store.count_hit(key)
    assert [statement.split()[:2] for statement in statements] == [["SELECT", "digest"]]


def test_a_hit_does_not_wait_for_a_writer_and_a_failed_write_leaves_nothing(store, open_store, key):
    publish(store, key)
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(ServiceError),
        open_store().engine.transaction() as execute,
    ):
        execute("DELETE FROM plans")
        assert pool.submit(store.find, key, 0).result(20)
        execute("DELETE FROM no_such_table")
    assert codes(store, key) == ["first"]


def test_a_damaged_version_is_not_served_and_its_pin_and_predecessor_stay(store, open_store, key, caplog):
    first, second = publish(store, key), publish(store, key, "second", 1)
    store.pin(key.id)
    damage = "UPDATE versions SET data = ? WHERE version = ?"
    store.engine.execute(damage, (second.data[:-1] + b"x", 2))
    assert open_store().find(key, 0).data == first.data
    assert "damaged" in caplog.text
    store.engine.execute(damage, (second.data, 1))  # A whole plan, but not the one that was stored.
    store = open_store()
    assert (store.find(key, 0), store.miss_reason(key, 0)) == (None, "file")
    publish(store, key, "again")
    assert codes(store, key) == ["again"] and store.plans(1)[0].pinned


def test_servers_that_publish_and_count_together_lose_nothing(open_store):
    stores, keys = [open_store(), open_store()], [key_of(name) for name in "abcd"]

    def work(number):
        store, key = stores[number % 2], keys[number // 2]
        store.publish(key, variant(key), PlanOrigin())
        use(store, key, 3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert [(listing.version, listing.uses) for listing in stores[0].plans(9)] == [(1, 6)] * 4
    assert stores[1].counts()["hits"] == 24


def test_timings_and_passes_are_shared_under_their_whole_key(store, open_store):
    for timing in (Timing(1.0, 0.5, 3), Timing(12.3456789, 0.04, 9)):
        store.measurements.add_timing("compiler", "hardware", "kernel", timing)
        store.measurements.add_pass("compiler", "target", "kernel")
    other = open_store().measurements
    assert other.timing("compiler", "hardware", "kernel") == timing
    assert other.timing("compiler", "other", "kernel") is None
    assert other.has_passed("compiler", "target", "kernel") and not other.has_passed(
        "other", "target", "kernel"
    )


def test_a_worker_is_listed_until_it_leaves_or_falls_silent(store, open_store):
    other, states = open_store(), ["idle"]
    for name in ("one", "two"):
        other.usage.register_worker(name, this_machine(), lambda: states[-1])
    states.append("compiling")
    other.usage.flush()
    assert [(each.name, each.machine, each.state) for each in store.usage.workers()] == [
        (name, this_machine(), "compiling") for name in ("one", "two")
    ]
    store.engine.execute(
        "INSERT INTO workers SELECT 'killed', machine, compiler, state, 1 FROM workers LIMIT 1"
    )
    other.close()
    assert store.usage.workers() == []


def test_an_older_schema_is_migrated_with_its_plans_and_pins(connect, open_store, key):
    data = variant(key).data
    with closing(connect()) as engine:
        migrate(engine, MIGRATIONS[:1])
        engine.execute(
            "INSERT INTO plans VALUES (?, ?, ?, ?, ?, 3, 0, 1, 1, 7, 1, 1)", (key.id, *key.parts.values())
        )
        engine.execute(
            "INSERT INTO versions VALUES (?, 1, ?, 'code', 'estimated', 1, ?, 1, ?)",
            (key.id, hashlib.sha256(data).hexdigest(), len(data), data),
        )
    store = open_store()
    use(store, key)
    assert store.find(key, 3).data == data and store.counts()["hits"] == 1
    assert [(listing.uses, listing.pinned) for listing in store.plans(9)] == [(8, True)]


def test_a_migration_that_fails_changes_nothing_and_a_newer_schema_is_refused(store, open_store, key):
    publish(store, key)
    with pytest.raises(ServiceError):
        migrate(store.engine, [*MIGRATIONS, ["DELETE FROM plans", "DELETE FROM no_such_table"]])
    assert open_store().find(key, 0)
    migrate(store.engine, [*MIGRATIONS, []])
    with pytest.raises(ServiceError, match=f"version {len(MIGRATIONS) + 1}.*upgrade zyxc"):
        open_store()


class ScriptedRunner:
    """Each search takes all of its budget by a made-up clock, and ends as the next step of the script says."""

    state, last_job = "idle", -99.0

    def __init__(self, store, monkeypatch, *script, share=1):
        self.store, self.script, self.share, self.searches, self.now = store, list(script), share, [], 0.0
        self.time = time.time
        monkeypatch.setattr(background_tuner, "time", self)

    def monotonic(self):
        return self.now

    def search(self, key, budget, request, should_yield, is_idle_work):
        assert read_request(request).options.budget == budget
        self.searches.append((key.graph[0], budget))
        self.now += budget * self.share
        step = self.script.pop(0) if self.script else codes(self.store, key)[0]
        if isinstance(step, Exception):
            raise step
        publish(self.store, key, step() if callable(step) else step, budget, is_timed=True)

    def exhaust(self):
        worker = BackgroundTuner(self.store, self, TuningPolicy(last_budget=999))
        while worker.tune(lambda: False):
            assert len(self.searches) < 20
        return self.searches


def test_idle_search_takes_owed_plans_and_then_the_most_used(store, monkeypatch):
    foreign = replace(key_of("e"), target=replace(this_machine(), threads=1000))
    for key, uses in ((key_of("a"), 5), (key_of("b"), 9), (key_of("c"), 4), (key_of("f"), 99)):
        publish(store, key)
        use(store, key, uses)
    store.pin(key_of("f").id)
    for key in (key_of("d"), foreign, replace(key_of("0"), compiler="older")):
        publish(store, key, budget=7)
    runner = ScriptedRunner(store, monkeypatch, share=0.1)
    runner.last_job = runner.now
    assert runner.exhaust() == [("d", 7)]
    runner.now += 30
    assert runner.exhaust() == [("d", 7), ("b", 3), ("a", 3)]


@pytest.mark.parametrize(
    ("script", "budgets"),
    [
        ([], [3, 12]),
        (["first", "second"], [3, 12, 48, 192]),
        ([ServiceError("crash"), StoreError("full")], [3, 3]),
    ],
    ids=["nothing better", "one win", "crashes"],
)
def test_idle_search_ends_after_two_that_find_nothing(store, key, monkeypatch, script, budgets):
    publish(store, key)
    use(store, key, 5)
    assert [budget for _, budget in ScriptedRunner(store, monkeypatch, *script).exhaust()] == budgets


def test_a_search_that_could_afford_nothing_is_not_the_last(store, key, monkeypatch):
    store.publish(key, variant(key, microseconds=5e6), PlanOrigin())
    use(store, key, 5)
    assert ScriptedRunner(store, monkeypatch, share=0.1).exhaust() == [("a", 3), ("a", 12)]


def test_an_interrupted_search_is_taken_up_again_and_by_one_worker_only(store, key, monkeypatch):
    publish(store, key, budget=1)
    second = ScriptedRunner(store, monkeypatch)
    first = ScriptedRunner(store, monkeypatch, JobCancelledError("a job came"), lambda: str(second.exhaust()))
    assert first.exhaust() == [("a", 1)]
    assert first.exhaust() == [("a", 1)] * 2
    assert second.searches == [] and store.plans(1)[0].cost == "measured"
