"""The benchmark of matmuls races each product, and reports what it timed."""

from bench.harness.result import Result
from bench.studies import matmul


def test_one_process_for_each_runner_serves_all_products():
    products = {
        "wide": matmul.Product(2, 3, 40, frozen=True),
        "turned": matmul.Product(5, 4, 3, (2,), transposed="ab"),
    }
    races = matmul.measure(["zyxc", "numpy"], 1, 0.0, products)
    assert list(races) == ["wide, 2x3x40*", "turned, 2 of 5'x4x3'"]
    for results in races.values():
        assert all(result.error < 1e-6 and result.seconds > 0 for result in results.values())
        assert results["zyxc"].roofline


def test_the_mean_is_geometric_and_against_the_fastest_peer():
    def race(**seconds):
        return {runner: Result(rounds=[each]) for runner, each in seconds.items()}

    races = {"a": race(zyxc=1, numpy=8, jax=9), "b": race(zyxc=2, numpy=5, jax=1)}
    text = matmul.markdown(races, race(float32=0.009, bfloat16=0.006))
    assert "The geometric mean is 2.00x, and the least 0.50x." in text
    assert text.endswith("1.50x.")
