"""Runs PyTorch's OpInfo database through `torch.compile(backend="zyxc")`, in float32, against eager mode.

    python tests/client/torch/opinfo_suite.py [OP]...

The exit status is 1 if an op is wrong or crashes, or if too few pass.
"""

import os
import sys
import tempfile
import warnings
from collections import Counter

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

import zyxc

SAMPLES = 3
LEAST_PASSES = 350
TOLERANCE = 1e-4
UNINITIALISED = ("empty", "new_empty")


def choose_samples(op):
    """The first, the last and some between."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float32))
    chosen = {round(n * (len(samples) - 1) / (SAMPLES - 1)) for n in range(SAMPLES)} if samples else ()
    return [((samples[n].input, *samples[n].args), samples[n].kwargs) for n in sorted(chosen)]


def difference(actual, expected, compare_values):
    if not isinstance(expected, torch.Tensor):
        return None if actual == expected else f"{actual} for {expected}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    if not compare_values or torch.equal(actual, expected):
        return None
    if not expected.is_floating_point():
        return "other integers"
    finite = expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
        return "other values that are not finite"
    error = (actual[finite].double() - expected[finite]).norm() / max(expected[finite].double().norm(), 1e-30)
    return None if error <= TOLERANCE else f"an error of {error:.1e}"


def check(op):
    """The verdict, and the reason for it."""
    function, samples = op.get_op(), choose_samples(op)

    def run(samples):
        # A copy makes the compiled code compute even a result that is only a view.
        return tree_map_only(
            torch.Tensor, torch.clone, [function(*args, **kwargs) for args, kwargs in samples]
        )

    def fresh():
        return tree_map_only(torch.Tensor, lambda x: x if x._is_view() else x.clone(), samples)

    expected, comparable = [], []
    try:
        for sample in fresh():
            state = torch.get_rng_state()
            results = tree_leaves(run([sample]))
            is_fixed = torch.equal(state, torch.get_rng_state()) and not op.name.startswith(UNINITIALISED)
            expected += results
            comparable += [is_fixed] * len(results)
    except Exception as error:
        return "not run", f"eager mode raises {type(error).__name__}"
    if not any(isinstance(x, torch.Tensor) for x in expected):
        return "not run", "it gives no tensor"
    torch.compiler.reset()
    options = {"fallback": False, "budget": 0}
    compiled = torch.compile(run, backend="zyxc", fullgraph=True, dynamic=False, options=options)
    try:
        actual = tree_leaves(compiled(fresh()))
    except BackendCompilerFailed as error:
        inner = error.inner_exception
        return ("falls back" if isinstance(inner, zyxc.Error) else "crashes"), f"{inner!r:.300}"
    except TorchDynamoException as error:
        return "not run", f"Dynamo cannot capture it: {type(error).__name__}"
    except Exception as error:
        return "crashes", f"{error!r:.300}"
    for case in zip(actual, expected, comparable, strict=True):
        if reason := difference(*case):
            return "wrong", reason
    return "passes" if all(comparable) else "passes, but for random or uninitialised values", ""


def main(names):
    counts = Counter()
    for op in database.op_db:
        if torch.float32 in op.supported_dtypes("cpu") and (not names or op.full_name in names):
            verdict, reason = check(op)
            counts[verdict] += 1
            print(f"{op.full_name}: {verdict}{reason and ': '}{reason}", flush=True)
    print(
        f"{counts.total()} ops:", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    )
    return bool(counts["wrong"] or counts["crashes"] or (not names and counts["passes"] < LEAST_PASSES))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # The database resets the seed inside random ops, which Dynamo cannot capture.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(ZYXC_HOME=home, ZYXC_SERVER="embedded")
        sys.exit(main(sys.argv[1:]))
