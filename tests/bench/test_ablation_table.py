"""The ablation never averages real models with programs that were written for a rule."""

from bench.harness.result import Result
from bench.studies import ablation
from bench.workloads import catalogue


def means(**gains):
    """The table's means for measured costs, if each workload gains so much from them."""
    ablations = {
        name: {column: Result(rounds=[gain]) for column in ablation.COMPILERS}
        | {ablation.MEASURED: Result(rounds=[1.0])}
        for name, gain in gains.items()
    }
    rows = [line.split("|") for line in ablation.markdown(ablations).splitlines() if "geometric mean" in line]
    return {row[1].strip(" *").removeprefix("geometric mean of "): row[5].strip() for row in rows}


def test_each_kind_of_workload_has_its_own_mean():
    assert means(mlp=1.0, low_rank=10.0, minilm=4.0, trace_of_product=40.0) == {
        "real models and layers": "2.00x",
        "programs written for a rule": "20.00x",
    }


def test_a_kind_that_was_not_run_has_no_mean():
    assert means(mlp=3.0) == {"real models and layers": "3.00x"}


def test_every_program_written_for_a_rule_is_a_workload():
    assert set(catalogue.WORKLOADS) > catalogue.WRITTEN_FOR_A_RULE
