"""Makes a failing case as small as it can be while it still fails."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from compiling import evaluate

from fuzzer.case import Call, pruned, with_sizes
from zyxc.compiler.ir.errors import BadInputError

MOST_ATTEMPTS = 400
SIZE_ATTRIBUTES = ("shape", "stop", "num", "n_rows", "n_cols", "num_classes")


def shrink(case, fails):
    """`fails` says whether a case still shows the fault. Each kind of step is taken for as long as it works."""
    attempts, before = MOST_ATTEMPTS, None
    while case is not before and attempts:
        before = case
        for step in (_fewer_calls, _fewer_outputs, _fewer_nodes, _plainer, _smaller_sizes, _simpler_values):
            # What a step offers before the one that worked has just been tried in vain.
            position = 0
            while attempts and position < len(offers := _offers(step, case)):
                attempts -= 1
                case, position = (
                    (offers[position], position) if fails(offers[position]) else (case, position + 1)
                )
    return case


def _offers(step, case):
    """The step's smaller cases that are valid."""
    offers = []
    for document, calls in step(case):
        document = pruned(document)
        names = [spec["name"] for spec in document["inputs"]]
        calls = tuple(replace(call, inputs={name: call.inputs[name] for name in names}) for call in calls)
        with suppress(BadInputError):
            smaller = replace(case, document=document, calls=calls)
            offers += [smaller] if smaller.named else []
    return offers


def _fewer_calls(case):
    if len(case.calls) > 1:
        yield from ((case.document, [call]) for call in case.calls)
    elif "sizes" in case.document:
        yield with_sizes(case.document, case.calls[0].sizes), [replace(case.calls[0], sizes={})]


def _fewer_outputs(case):
    document, outputs = case.document, case.document["outputs"]
    for name in outputs if len(outputs) > 1 else ():
        yield _with_outputs(document, [other for other in outputs if other != name]), case.calls
    for node in document["nodes"]:
        if node["name"] not in outputs:
            yield _with_outputs(document, [node["name"]]), case.calls


def _with_outputs(document, outputs):
    inputs = [
        spec if spec.get("donate") in outputs else spec | {"donate": None} for spec in document["inputs"]
    ]
    return document | {"inputs": inputs, "outputs": outputs}


def _fewer_nodes(case):
    """A node becomes an input that holds its value, or its readers take one of its arguments."""
    document = case.document
    inner = [node for node in reversed(document["nodes"]) if node["name"] not in document["outputs"]]
    if inner and "sizes" not in document:
        everything = _with_outputs(document, [node["name"] for node in inner])
        with suppress(BadInputError):
            calls = [Call(call.inputs | evaluate(everything, call.inputs), {}) for call in case.calls]
            for node in inner:
                value = calls[0].inputs[node["name"]]
                spec = {"name": node["name"], "dtype": value.dtype.name, "shape": list(value.shape)}
                nodes = [other for other in document["nodes"] if other is not node]
                yield document | {"inputs": [*document["inputs"], spec], "nodes": nodes}, calls
    for node in inner:
        for arg in dict.fromkeys(arg for arg in node.get("args", ()) if isinstance(arg, str)):
            nodes = [
                other | {"args": [arg if each == node["name"] else each for each in other.get("args", ())]}
                for other in document["nodes"]
            ]
            yield document | {"nodes": nodes}, case.calls


def _plainer(case):
    inputs = case.document["inputs"]
    for spec in inputs:
        if spec.get("frozen") or spec.get("donate"):
            plain = {key: spec[key] for key in ("name", "dtype", "shape")}
            yield case.document | {"inputs": [plain if each is spec else each for each in inputs]}, case.calls


def _smaller_sizes(case):
    """Every axis of one size gets the same smaller one."""
    document = case.document
    sizes = {size for spec in document["inputs"] for size in spec["shape"] if isinstance(size, int)}
    for old in sorted(sizes, reverse=True):
        for new in sorted({1, 2, old // 8, old // 2, old - 1} & set(range(1, old))):

            def resized(value, old=old, new=new):
                return (
                    [new if each == old else each for each in value]
                    if isinstance(value, list)
                    else resized([value])[0]
                )

            inputs = [spec | {"shape": resized(spec["shape"])} for spec in document["inputs"]]
            nodes = [
                node
                | {
                    "attrs": {
                        k: resized(v) if k in SIZE_ATTRIBUTES else v for k, v in node.get("attrs", {}).items()
                    }
                }
                for node in document["nodes"]
            ]
            calls = [replace(call, inputs=_cropped(document, call.inputs, old, new)) for call in case.calls]
            yield document | {"inputs": inputs, "nodes": nodes}, calls


def _cropped(document, arrays, old, new):
    cropped = {}
    for spec in document["inputs"]:
        x = np.array(arrays[spec["name"]][tuple(slice(new if n == old else None) for n in spec["shape"])])
        may_index = (
            x.dtype.kind in "iu"
            and x.size
            and -old <= int(x.min())
            and new <= max(int(x.max()), -int(x.min()) - 1) < old
        )
        cropped[spec["name"]] = np.asarray(x.astype(np.int64) % new, x.dtype) if may_index else x
    return cropped


def _simpler_values(case):
    for name in case.calls[0].inputs:
        if not all((call.inputs[name] == 1).all() for call in case.calls):
            calls = [replace(c, inputs=c.inputs | {name: np.ones_like(c.inputs[name])}) for c in case.calls]
            yield case.document, calls
