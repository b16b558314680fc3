"""Runs a graph under each schedule of its contractions and its attention."""

import itertools

import pytest
from compiling import compile_document
from emulated_gpu import GUARDS, ORDERS, EmulatedGpu

from zyxc.compiler.backends.cuda.backend import CudaBackend
from zyxc.compiler.kernel.description import Kind

TARGET = "cuda:sm_90"


@pytest.fixture
def each_schedule(monkeypatch):
    """Gives a graph's program under each schedule of its tiled kernels, and the schedules' descriptions."""
    offered = CudaBackend.variants

    def programs(graph):
        counts = [1]
        for pick in itertools.takewhile(lambda pick: pick < max(counts), itertools.count()):

            def only_one(self, kernel, pick=pick):
                variants = offered(self, kernel)
                if kernel.kind not in (Kind.CONTRACTION, Kind.ATTENTION):
                    return variants
                counts.append(len(variants))
                return [variants[pick % len(variants)]]

            monkeypatch.setattr(CudaBackend, "variants", only_one)
            gpu = EmulatedGpu(guard=GUARDS[pick % 2])
            program = compile_document(graph, TARGET, gpu=gpu)

            def in_each_order(inputs, gpu=gpu, program=program):
                results = [list(program(inputs).values()) for gpu.order in ORDERS]
                assert len({b"".join(x.tobytes() for x in each) for each in results}) == 1
                return results[0]

            yield in_each_order, [f"{k['kind']}: {k['schedule']}" for k in program.report["kernels"]]

    return programs
