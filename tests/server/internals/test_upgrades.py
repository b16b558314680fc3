"""What a team's store and its workers do with plans that another build or machine made."""

import json
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

from stored_plans import key_of, publish, variant

from zyxc.compiler.plan.file import decode_plan, encode_plan
from zyxc.server.jobs.admission import Admitted
from zyxc.server.jobs.background_tuner import BackgroundTuner
from zyxc.server.service import Service
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.plan_store import PlanOrigin
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.stored_plan import StoredPlan
from zyxc.server.store.team import TeamStore


def test_a_pin_on_a_server_outlasts_its_upgrade(tmp_path):
    new = key_of("a")
    old = replace(new, compiler="older")
    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        publish(store, old, "chosen")
        publish(store, new, "fresh")
        service = Service(store, Mock())
        store.pin(old.id)
        for report in (service.look_up(new, 60), service.compile(Admitted(new, 60, b""))):
            answer = json.loads(report.body)
            assert (answer["code"], answer["plan"]) == ("chosen", old.id)
        store.pin(old.id, False)
        assert json.loads(service.look_up(new, 0).body)["code"] == "fresh"


def test_an_idle_worker_checks_a_plan_that_its_maker_could_not(tmp_path):
    def checked_on(key: CacheKey, *devices):
        plan = decode_plan(variant(key).data)[0]
        plan = replace(plan, report=plan.report | {"checked_on": devices})
        incumbent = store.find(key, 0)
        store.publish(key, StoredPlan(plan, encode_plan(plan)), PlanOrigin(incumbent and incumbent.digest))

    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        checked_on(key_of("a"), "cpu")
        checked_on(key_of("b"))
        checked_on(replace(key_of("c"), target=replace(key_of().target, system="another")))
        runner = Mock(state="idle", last_job=0)
        runner.search.side_effect = lambda key, *args, **keywords: checked_on(key, "cpu")
        tuner = BackgroundTuner(store, runner)
        assert [tuner.tune(lambda: False) for _ in range(2)] == [True, False]
        assert runner.search.call_args.args[0] == key_of("b")
