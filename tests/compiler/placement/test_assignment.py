"""The solver's devices against those that trying every choice finds."""

import random
from itertools import pairwise, product
from math import inf

import pytest

from zyxc.compiler.placement.assignment import Datum, Problem, Task, assign

DEVICES = ("cpu", "cuda")


def random_problem(seed, count):
    draw = random.Random(seed)

    def datum(**where):
        moving = {device: 10 ** draw.uniform(0, 2) for device in DEVICES}
        return Datum(draw.randint(1, 100), moving, lasting=draw.random() < 0.2, **where)

    data, tasks = {}, []
    for _ in range(count):
        reads = draw.sample(list(data)[-6:], min(len(data), draw.randint(1, 3)))
        if draw.random() < 0.4:
            reads.append(len(data))
            data[len(data)] = datum(home=draw.choice(("cpu", "cpu", "cuda")))
        writes = tuple(range(len(data), len(data) + draw.randint(1, 2)))
        data |= {array: datum(wanted=draw.choice((*DEVICES, "cpu", *[None] * 9))) for array in writes}
        allowed = draw.choice([DEVICES] * 8 + [("cpu",), ("cuda",)])
        times = {device: 10 ** draw.uniform(0, 3 if device == "cpu" else 2) for device in allowed}
        tasks.append(Task(times, tuple(reads), writes))
    return Problem(tasks, data)


def simulate(problem, devices):
    """The time and the GPU's peak memory, from running the tasks one by one."""
    at = {array: {datum.home} for array, datum in problem.data.items() if datum.home}
    time = 0.0

    def fetch(array, device):
        missing = device not in at[array]
        at[array].add(device)
        return problem.data[array].moving[device] * missing

    for task, device in zip(problem.tasks, devices, strict=True):
        time += task.microseconds[device] + sum(fetch(array, device) for array in task.reads)
        at |= {array: {device} for array in task.writes}
    time += sum(fetch(array, datum.wanted) for array, datum in problem.data.items() if datum.wanted)

    def is_held(array, datum, turn):
        def is_used(tasks):
            return any(array in task.reads + task.writes for task in tasks)

        if datum.lasting or "cuda" in (datum.home, datum.wanted):
            return True
        return is_used(problem.tasks[: turn + 1]) and (datum.wanted or is_used(problem.tasks[turn:]))

    on_gpu = [(array, datum) for array, datum in problem.data.items() if "cuda" in at[array]]
    turns = range(len(devices))
    return time, max(sum(d.nbytes for array, d in on_gpu if is_held(array, d, turn)) for turn in turns)


@pytest.mark.parametrize("seed", range(40))
def test_the_devices_are_as_quick_as_the_best_of_all_that_fit(seed):
    problem = random_problem(seed, 3 + seed % 5)
    outcomes = [simulate(problem, each) for each in product(*(task.microseconds for task in problem.tasks))]
    least, wished = min(held for _, held in outcomes), min(outcomes)[1]
    for room in (inf, wished, max(wished - 1, least), (least + wished) // 2, least):
        time, held = simulate(problem, assign(problem, room))
        assert held <= room
        assert time == pytest.approx(min(time for time, held in outcomes if held <= room))


def test_an_array_that_several_tasks_read_pays_for_one_move():
    moving = dict.fromkeys(DEVICES, 25.0)
    readers = [Task({"cpu": 11.0, "cuda": 1.0}, (0,), ())] * 3
    data = {0: Datum(8, moving, home="cpu")}
    assert assign(Problem(readers[:2], data)) == ["cpu"] * 2
    assert assign(Problem(readers, data)) == ["cuda"] * 3


def test_a_long_model_that_half_fits_is_split_once_even_with_no_time_for_the_integer_program():
    """Layer n reads array n and a weight, which is prepared from an input."""
    count, dear, cheap = 500, dict.fromkeys(DEVICES, 30.0), dict.fromkeys(DEVICES, 0.03)
    given, weights = range(1000, 1000 + count), range(2000, 2000 + count)
    data = {n: Datum(1, dear) for n in range(count)} | {
        0: Datum(1, dear, "cpu"),
        count: Datum(1, dear, wanted="cpu"),
    }
    data |= dict.fromkeys(given, Datum(100, cheap, "cpu")) | dict.fromkeys(
        weights, Datum(100, cheap, lasting=True)
    )
    prepare = [Task({"cpu": 0.1, "cuda": 0.01}, (x,), (w,)) for x, w in zip(given, weights, strict=True)]
    layers = [Task({"cpu": 20.0, "cuda": 1.0}, (n, w), (n + 1,)) for n, w in enumerate(weights)]
    devices = assign(Problem(prepare + layers, data, count), 100 * 251, seconds=0)[count:]
    assert devices.count("cuda") == 250
    assert sum(a != b for a, b in pairwise(devices)) == 1


def test_thousands_of_tasks_get_devices_that_no_single_change_improves():
    problem = random_problem(0, 3000)
    devices = assign(problem)

    def time(array):
        datum, users = problem.data[array], problem.users[array]
        needed = {datum.wanted, *(devices[turn] for turn in users)} - {None, datum.home or devices[users[0]]}
        return sum(datum.moving[device] for device in needed)

    for turn, task in enumerate(problem.tasks):
        chosen, times = devices[turn], {}
        for devices[turn], own in task.microseconds.items():
            times[devices[turn]] = own + sum(map(time, task.reads + task.writes))
        devices[turn] = chosen
        assert times[chosen] <= min(times.values()) + 1e-3
