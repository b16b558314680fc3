"""Profiles a call of a Program, after as much warming up as its caller could not tell from none."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from zyxc._profile.profile import Profile
from zyxc.runtime.timeline.recording import record_call


def profile_program(
    program: Any, inputs: Mapping[str, Any] | None, sizes: Mapping[str, int] | None
) -> Profile:
    """`program` is a Program, whose module imports this one."""
    call = partial(program, inputs, sizes=sizes)
    if not hasattr(program, "_plan"):  # An ONNX model may run any number of plans. It takes no donations.
        return Profile(record_call(call, call), {})
    program._load()
    without_donation = copy.copy(program)
    without_donation._donors = []
    return profile_call(program, call, partial(without_donation, inputs, sizes=sizes))


def profile_call(program: Any, call: Callable[[], Any], rehearse: Callable[[], object]) -> Profile:
    """`call` runs the plan of `program`, unless that is None. So does `rehearse`, without writing to the inputs."""
    if program is None:
        return Profile(record_call(call, None), {})
    executable = program._load()
    timeline = record_call(call, None if executable.plan.is_stateful else rehearse, [executable])
    return Profile(timeline, program._attachment.lines)
