"""A jitted function can be copied, pickled and sent to another process."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import zyxc

X = np.arange(3.0)


def plain(x, n=2):
    return x * n


class Model:
    def __init__(self):
        self.w = np.ones(3)
        self.fast = zyxc.jit(self.forward, budget=0, fallback=False)

    def forward(self, x):
        return x * self.w

    @zyxc.jit(budget=0, fallback=False)
    def decorated(self, x):
        return x * self.w

    @zyxc.jit(budget=0, fallback=False)
    @classmethod
    def of_the_class(cls, x):
        return x * 2


COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_keeps_its_keywords(duplicate, alike):
    copied = duplicate(
        zyxc.jit(plain, budget=0, fallback=False, static_argnums=iter([1]), sizes={"x": ("n",)})
    )
    for n in (2, 3, 4):
        alike(copied(X, n), X * n)
    assert [list(program.sizes) for program in copied.programs] == [["n"]] * 3
    alike(duplicate(Model.of_the_class)(X), X * 2)


@pytest.mark.parametrize("duplicate", COPIES)
def test_the_method_of_a_copy_uses_the_copy(duplicate, alike):
    model = Model()
    model.fast(X)
    copied, alone, bound = duplicate(model), duplicate(model.fast), duplicate(model.decorated)
    copied.w += 1
    model.w += 2
    alike(
        [copied.fast(X), copied.decorated(X), alone(X), bound(X), model.fast(X)], [X * 2, X * 2, X, X, X * 3]
    )


POOL = """
import multiprocessing, sys
import numpy as np, zyxc

def plain(x):
    return x * 2

@zyxc.jit(budget=0, fallback=False)
def decorated(x):
    return x * 2

named = zyxc.jit(plain, budget=0, fallback=False)

class Model:
    gain = 2

    def forward(self, x):
        return x * self.gain

if __name__ == "__main__":
    functions = decorated, named, zyxc.jit(Model().forward, budget=0, fallback=False)
    x = np.arange(3.0)
    decorated(x)
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print([pool.apply_async(function, [x]).get(60).tolist() for function in functions])
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_it_goes_to_a_process_pool(method, tmp_path):
    (script := tmp_path / "pool.py").write_text(POOL)
    output = subprocess.check_output([sys.executable, script, method], text=True, timeout=120)
    assert output.strip() == str([[0.0, 2.0, 4.0]] * 3)
