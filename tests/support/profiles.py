"""What the tests of profiles check of each: sums that must agree, and the rules of the trace event format."""

import json
from collections import defaultdict

import pytest


def assert_adds_up(profile):
    """For a call on one device, whose launches cannot overlap."""
    total = sum(kernel.microseconds for kernel in profile.kernels)
    assert 0 < total <= profile.microseconds
    assert sum(line.microseconds for line in profile.lines) == pytest.approx(total)
    assert all(0 <= line.microseconds <= line.inclusive_microseconds * (1 + 1e-9) for line in profile.lines)


def launches_by_source(profile, op):
    """Of the kernels that have this op, by the source with the most work."""
    counts = defaultdict(int)
    for kernel in profile.kernels:
        if op in kernel.ops:
            counts[kernel.sources[0]] += kernel.launches
    return dict(counts)


def read_trace(path):
    """Its complete events, each with the name of its `track` and of its `parent`. On each track they must nest."""
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {x["tid"]: x["args"]["name"] for x in events if (x["ph"], x["name"]) == ("M", "thread_name")}
    assert {x["ph"] for x in events} == {"M", "X"} and len({x["pid"] for x in events}) == 1
    complete, stacks = [x for x in events if x["ph"] == "X"], defaultdict(list)
    for event in complete:
        start, length = round(1000 * event["ts"]), round(1000 * event["dur"])
        assert start >= 0 and length >= 0 and event["name"] and event["cat"]
        stack = stacks[event["tid"]]
        while stack and stack[-1][1] <= start:
            stack.pop()
        assert not stack or start + length <= stack[-1][1], f"{event} overlaps {stack[-1][0]}"
        event |= {"track": tracks[event["tid"]], "parent": stack[-1][0] if stack else None}
        stack.append((event["name"], start + length))
    return complete


def trace_of(profile, folder):
    profile.save(folder / "trace.json")
    return read_trace(folder / "trace.json")
