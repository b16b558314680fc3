"""Builds CUDA source for the CPU with g++, and runs its launches on the scheduler of emulated_gpu.cpp."""

import ctypes
import itertools
import math
import mmap
import re
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

from zyxc.compiler.ir.errors import DeviceError
from zyxc.compiler.ir.sizes import round_up

ORDERS = ("forward", "reverse", "shuffled")
POISON = 0xFF
"""A NaN in every float type."""
MOST_SHARED_BYTES = 48 << 10
MOST_PARAMETER_BYTES = 4 << 10
OPTIMISING_NANOSECONDS = 50_000
"""For each character. A kernel is optimised only once it has run for as long as that would take."""

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fcf-protection=none"]
_KERNEL_FLAGS = [
    *("-w", "-nostdlib", "-fvisibility=hidden", "-fno-gnu-unique", "-fno-asynchronous-unwind-tables"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-fno-threadsafe-statics"),
    *("-fsanitize=alignment,bounds,signed-integer-overflow", "-fno-sanitize-recover"),
]
_BARE_TRAPS = "-fsanitize-undefined-trap-on-error"
"""Builds a quarter sooner than checks that name their cause."""
_libc = ctypes.CDLL(None)
_kernels = {}


class KernelFault(DeviceError):
    """A kernel, or the code that drives the device, did what a GPU would refuse or might get wrong."""

    address = None


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "args", "shared")),
        *(
            (name, ctypes.c_long)
            for name in ("shared_count", "blocks", "threads", "order", "first", "stride")
        ),
        *((name, ctypes.c_long) for name in ("done", "nanoseconds", "random")),
        ("address", ctypes.c_void_p),
        ("fault", ctypes.c_char * 256),
    )


class Kernel:
    def __init__(self, name, source):
        self.name, self.source = name, source
        signature = re.search(rf"__global__([^;{{]*?)\b{name}\s*\(([^)]*)\)", source)
        if not signature:
            raise KernelFault(f"the source has no kernel {name}")
        bounds = re.search(r"__launch_bounds__\((\d+)", signature[1])
        self.most_threads = int(bounds[1]) if bounds else 1024
        self.parameters = [re.sub(r"\w+\s*$", "", each) for each in signature[2].split(",") if each.strip()]
        if 8 * len(self.parameters) > MOST_PARAMETER_BYTES:
            raise KernelFault(f"{name} has more than {MOST_PARAMETER_BYTES} bytes of parameters")
        self._patience = OPTIMISING_NANOSECONDS * len(source)
        self.entry, self.shared, self.is_optimised = None, [], False
        self.workspace = {}
        """By name, its arrays in global memory."""

    def run(self, blocks, threads, args, order, random):
        first, stride = {"forward": (0, 1), "reverse": (blocks - 1, blocks - 1)}.get(order, (0, 0))
        while math.gcd(stride, blocks) != 1:
            first, stride = random.randrange(blocks), random.randrange(blocks)
        words = (ctypes.c_longlong * len(args))(*args)
        launch = _Launch(
            args=ctypes.addressof(words), blocks=blocks, threads=threads, first=first, stride=stride
        )
        launch.order, launch.random = ORDERS.index(order), random.getrandbits(63)
        for name, array in self.workspace.items():
            ctypes.memset(array, 0 if "counts" in name else POISON, len(array))
        try:
            self._continue(launch)
        except KernelFault:
            if launch.fault.endswith(b"trap") and not self.is_optimised:
                build([self], "-O0")
                self._continue(launch)  # The same block again, to learn the cause.
            raise
        if launch.done < blocks:
            self.optimise()
            self._continue(launch)
        if any(any(array.raw) for name, array in self.workspace.items() if "counts" in name):
            raise KernelFault(f"{self.name} leaves a count in its workspace for its next launch to find")

    def run_singly(self, blocks, threads, args, stride):
        """Yields after each block. They run `stride` apart, and the kernel is not optimised."""
        words = (ctypes.c_longlong * len(args))(*args)
        launch = _Launch(args=ctypes.addressof(words), blocks=blocks, threads=threads, stride=stride)
        self._patience = 0
        while launch.done < blocks:
            self._continue(launch)
            yield

    def shared_spans(self):
        return (ctypes.c_long * (2 * len(self.shared)))(*(word for x in self.shared for word in x[:2]))

    def optimise(self):
        if not self.is_optimised:
            build([self], "-O2", "-march=native")
            self.is_optimised = True

    def _continue(self, launch):
        spans = self.shared_spans()
        launch.entry, launch.shared, launch.shared_count = (
            self.entry,
            ctypes.addressof(spans),
            len(self.shared),
        )
        launch.nanoseconds = 0 if self.is_optimised else max(self._patience, 1)
        for start, size, margin in self.shared:
            ctypes.memset(start + size, POISON, margin)
        launch.fault = b""
        began = time.thread_time_ns()
        _scheduler().emulated_run(ctypes.byref(launch))
        self._patience -= time.thread_time_ns() - began
        if launch.fault:
            fault = KernelFault(f"{self.name}, {launch.fault.decode()}")
            fault.address = launch.address
            raise fault
        if any(not is_poison(start + size, margin) for start, size, margin in self.shared):
            raise KernelFault(f"{self.name} writes past the end of its shared memory")


def load_kernels(codes):
    """Builds those that this process has not yet built, all in one run of g++."""
    keys = [(code.name, code.source) for code in codes]
    if new := {key: Kernel(*key) for key in keys if key not in _kernels}:
        build(list(new.values()), "-O0", _BARE_TRAPS)
        _kernels.update(new)
    return [_kernels[key] for key in keys]


def forbid(start, nbytes):
    """Makes any access to these whole pages a fault."""
    if nbytes > 0 and _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(nbytes), 0):
        raise OSError("mprotect failed")


def is_poison(start, nbytes):
    return ctypes.string_at(start, nbytes).count(POISON) == nbytes


def build(kernels, *flags, headers=()):
    parts = [f'#include "{_HERE / header}"' for header in ("cuda_shim.h", *headers)]
    parts.append('char origin [[gnu::visibility("default")]] = 1;')
    for number, kernel in enumerate(kernels):
        args = ", ".join(f"({type})args[{n}]" for n, type in enumerate(kernel.parameters))
        parts += [
            f'namespace kernel{number}_ {{\n#line 1 "{kernel.name}.cu"',
            kernel.source.replace('extern "C" ', ""),
            f'extern "C" [[gnu::visibility("default")]] UNCOUNTED void launch{number}(const long long* args) {{',
            f"{kernel.name}({args}); }} }}",
        ]
    _scheduler()
    path = _gxx("\n".join(parts), *_KERNEL_FLAGS, *flags)
    library = ctypes.CDLL(path)
    has_variables = any(re.search("__shared__|workspace_", kernel.source) for kernel in kernels)
    variables = _variables(path, library) if has_variables else []
    path.unlink()
    for number, kernel in enumerate(kernels):
        kernel.entry = ctypes.cast(library[f"launch{number}"], ctypes.c_void_p).value
        own = {name: place for name, *place in variables if f"kernel{number}_" in name}
        kernel.shared = [_guard(*place) for name, place in own.items() if "workspace_" not in name]
        for name, (start, size, _) in own.items():
            if found := re.search(r"workspace_[a-z]+_\d+", name):
                array = (ctypes.c_char * size).from_address(start)
                # A launch may be under way.
                array.raw, kernel.workspace[found[0]] = kernel.workspace.get(found[0], array).raw, array
        if (total := sum(size for _, size, _ in kernel.shared)) > MOST_SHARED_BYTES:
            raise KernelFault(
                f"{kernel.name} has {total} bytes of shared memory, and may have {MOST_SHARED_BYTES}"
            )


def _variables(path, library):
    """The name, start and size of each variable that has no first value, and where the next one starts."""
    listing = subprocess.check_output(["nm", "--numeric-sort", "--print-size", path], text=True)
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) == 4]
    base = ctypes.addressof(ctypes.c_char.in_dll(library, "origin"))
    base -= next(int(at, 16) for at, *_, name in rows if name == "origin")
    found = [(name, base + int(at, 16), int(size, 16)) for at, size, kind, name in rows if kind in "bBvV"]
    ends = [start for _, start, _ in found[1:]] + [round_up(x[1] + x[2], mmap.PAGESIZE) for x in found[-1:]]
    return [(*variable, end) for variable, end in zip(found, ends, strict=True)]


def _guard(start, size, limit):
    """Forbids the pages between a shared array and `limit`, and gives it a margin up to the first of them."""
    end = min(round_up(start + size, mmap.PAGESIZE), limit)
    forbid(end, (limit - end) // mmap.PAGESIZE * mmap.PAGESIZE)
    return start, size, end - start - size


@cache
def _scheduler():
    return _load("emulated_gpu.cpp", "-U_FORTIFY_SOURCE")


def load_library(file, *flags):
    """Builds C++ of this folder that may call the scheduler, and that kernels may call."""
    _scheduler()
    return _load(file, *flags)


def _load(file, *flags):
    path = _gxx(
        f'#include "{_HERE / file}"', "-O2", "-fno-semantic-interposition", "-Wl,--no-as-needed", *flags
    )
    return ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)  # With the GIL held, since its state is global.


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="zyxc-emulator-")


def _gxx(source, *flags, numbers=itertools.count()):  # noqa: B008
    path = Path(_folder().name, f"{next(numbers)}.so")
    command = ["g++", *_FLAGS, *flags, "-xc++", "-", "-o", path, "-lgcc"]
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if result.returncode:
        raise KernelFault(f"g++ refuses the source:\n{result.stderr[:4000]}")
    return path
