"""From a graph, its weights and samples to a Program within a tolerance. Every front end comes here."""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from zyxc._api.arrays import fingerprint
from zyxc._api.program import Program, make_program, program_of
from zyxc._plans.progress import showing_progress
from zyxc._plans.source import Answer, chosen_server, obtain_plan
from zyxc._precision.report import precision_report
from zyxc._precision.samples import Sample, distinct
from zyxc._precision.search import Calibration, search_precisions
from zyxc._precision.tolerance import FEWEST_SAMPLES, WHY_SO_MANY
from zyxc._privacy.conceal import conceal
from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadInputError, BadValueError
from zyxc.compiler.ir.graph import Graph, NamedGraph
from zyxc.compiler.ir.unmarking import unmark
from zyxc.compiler.options import Options
from zyxc.compiler.placement.targets import choose_target
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import Recipe, decode_plan, encode_plan
from zyxc.compiler.target import Target
from zyxc.server.store.digest import compiler_digest, source_digest
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.system.home import find_home
from zyxc.server.system.log import configure_log, log


def calibrate(
    named: NamedGraph,
    weights: Mapping[int, Array],
    samples: Sequence[Sample],
    tolerance: float,
    targets: tuple[Target, ...],
    options: Options,
    server: str | None,
) -> Program:
    """`weights` are the values of the frozen inputs, by position. The Program is yet to be bound to them."""
    configure_log()
    if not all(rule.is_saturable for rule in named.graph.rules):
        raise BadValueError(
            "a tolerance cannot be calibrated with a rule that makes a call or has complex numbers"
        )
    started, named, samples = time.monotonic(), _without_markers(named), distinct(samples)
    if len(samples) < FEWEST_SAMPLES:
        raise BadValueError(f"a tolerance needs {WHY_SO_MANY}, and these are all the same")
    canonical, private = conceal(named.graph)
    target = choose_target(canonical.graph, targets)
    prints = {named.input_names[n]: fingerprint(weights[n]) for n in canonical.input_origins if n in weights}
    answers: dict[tuple[str, Target], Answer] = {}
    rules = canonical.graph.rules

    def answer(graph: Graph, target: Target) -> Answer:
        graph = replace(graph, rules=rules)
        if (key := (structural_hash(graph), target)) not in answers:
            answers[key] = obtain_plan(graph, target, options, server)
        return answers[key]

    facts = (
        (structural_hash(canonical.graph), canonical.input_origins, canonical.size_origins),
        (named.input_names, named.output_names, named.graph.inputs),
        (prints, [fingerprint(x) for x in private.values()], [sample.digest for sample in samples]),
        (tolerance, target, options, chosen_server(server), compiler_digest(), source_digest(__package__)),
    )
    id = hashlib.sha256(repr(facts).encode()).hexdigest()
    if earlier := _recall(id):
        # The server may have improved the plan since.
        plan, report = answer(canonicalize(Recipe.of(earlier._plan).graph).graph, target)
        attachment = replace(earlier._attachment, report=report | {"precision": earlier.report["precision"]})
        return program_of(plan, attachment)

    def planner(target: Target) -> Callable[[Graph], Plan]:
        return lambda graph: answer(graph, target)[0]

    task = Calibration(named, weights, samples, tolerance, target, planner)
    with showing_progress():
        outcome = search_precisions(task)
    if not outcome.operands:
        log.warning(
            "the tolerance changes nothing: no float output depends on a product with a frozen operand"
        )
    elif tolerance and not outcome.choice:
        log.warning("the tolerance changes nothing: no narrower precision is both faster and within it")
    canonical, private = conceal(outcome.named.graph)
    plan, report = answer(canonical.graph, target)
    report = report | {"seconds": time.monotonic() - started, "precision": precision_report(task, outcome)}
    attachment = make_program(plan, outcome.named, canonical, report, private)._attachment
    attachment = replace(attachment, calibrated=prints if outcome.choice else {})
    PlanCache(find_home()).write(id, encode_plan(plan, attachment))
    return program_of(plan, attachment)


def _recall(id: str) -> Program | None:
    """A calibration is kept as its saved Program among the cache's plans, and is evicted and cleared with them."""
    cache = PlanCache(find_home())
    try:
        plan, attachment = decode_plan(cache.path(id).read_bytes())
    except (OSError, BadInputError):
        return None
    cache.note_use(id)
    return program_of(plan, attachment) if attachment else None


def _without_markers(named: NamedGraph) -> NamedGraph:
    """A `stop_gradient` does not stop an error."""
    graph, origins = unmark(named.graph)
    places = {id: named.places[origin] for id, origin in enumerate(origins) if origin in named.places}
    return replace(named, graph=graph, places=places).with_rules(named.graph.rules)
