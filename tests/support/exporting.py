"""Exports a Program with `zyxc export`, links it with `cc`, and calls it."""

import ctypes
import re
import subprocess

import numpy as np
from command_line import command

STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")


def export(program, folder, *flags):
    program.save(folder / "plan.zyxc", weights=True)
    command("export", folder / "plan.zyxc", "-o", folder, *flags)


def cc(folder, *args, output="example"):
    link = ["cc", *STRICT, "-Wl,--fatal-warnings", *args, "-lm", "-pthread", "-o", output]
    subprocess.run(link, cwd=folder, check=True)
    return folder / output


def run_example(folder, sizes, inputs, emulator=()):
    """The result of the example, once it is linked."""
    arguments = [*emulator, folder / "example", folder / "model.weights", *map(str, sizes)]
    return subprocess.run(arguments, input=joined(inputs), capture_output=True, env={}, timeout=60)


def joined(arrays):
    return b"".join(x.tobytes() for x in arrays)


class StatusError(Exception):
    """Its message is the status's name in the header."""


class Linked:
    """An export as a shared library in this process."""

    def __init__(self, program, folder, threads=3, flags=()):
        export(program, folder)
        self.program, self.folder, self.handle = program, folder, ctypes.c_void_p()
        self.library = ctypes.CDLL(cc(folder, "-shared", "-fPIC", *flags, "model.o", output="model.so"))
        self._max_rank = int(re.search(r"MAX_RANK = (\d+)", (folder / "model.h").read_text())[1])
        self.open(folder / "model.weights", threads)

    def open(self, weights, threads):
        self.library.model_close(self.handle)
        self.check(self.library.model_open(bytes(weights), threads, ctypes.byref(self.handle)))

    def check(self, status):
        if status:
            lines = (self.folder / "model.h").read_text().replace(",", "").splitlines()
            raise StatusError(next(line.split()[0] for line in lines if line.endswith(f" = {status}")))

    def run(self, sizes, arrays):
        """Gives the shape that each array has after the run."""
        buffers = np.array([(x.ctypes.data, x.nbytes) for x in arrays], np.uint64)
        layouts = np.zeros((len(arrays), 2 + self._max_rank), np.int64)
        self.check(self.library.model_run(self.handle, self._sizes(sizes), buffers.ctypes, layouts.ctypes))
        return [tuple(layout[2 : 2 + layout[1]]) for layout in layouts]

    def shape(self, sizes, array):
        layout = np.zeros(34, np.int64)
        self.check(self.library.model_shape(self._sizes(sizes), array, layout.ctypes))
        return tuple(layout[2 : 2 + layout[1]])

    def __call__(self, inputs, **sizes):
        arrays = [inputs[x.name] for x in self.program.inputs if not x.frozen]
        specs = enumerate(self.program.outputs, len(arrays))
        outputs = {x.name: np.empty(self.shape(sizes, n), x.dtype) for n, x in specs}
        shapes = self.run(sizes, [*arrays, *outputs.values()])[len(arrays) :]
        pairs = zip(outputs.items(), shapes, strict=True)
        return {name: np.ndarray(shape, x.dtype, x) for (name, x), shape in pairs}

    def assert_same_bits(self, inputs, **sizes):
        actual, expected = self(inputs, **sizes), self.program(inputs, sizes=sizes)
        assert [x.shape for x in actual.values()] == [x.shape for x in expected.values()]
        assert joined(actual.values()) == joined(expected.values())

    def _sizes(self, sizes):
        return np.array([sizes[name] for name in self.program.sizes], np.int64).ctypes
