"""Loads object code into this process, with LLVM's ORC linker."""

import itertools
import os
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from zyxc.compiler.ir.errors import DeviceError
from zyxc.compiler.plan import KernelCode
from zyxc.compiler.target import Target

LOCK = llvm.ffi.lib._lock._lock
"""The re-entrant lock that llvmlite takes for every call. It guards the runtime's set-up too."""


def _release_after_fork() -> None:
    """A fork that was waiting for this very import runs this hook without having run the one before."""
    with suppress(RuntimeError):
        LOCK.release()


# A child forked while another thread is inside LLVM would find the lock held for ever.
os.register_at_fork(
    before=LOCK.acquire, after_in_parent=_release_after_fork, after_in_child=LOCK._at_fork_reinit
)

_library_numbers = itertools.count()


class Library:
    """One object file, in a namespace of its own. Its code is unloaded when this object goes."""

    def __init__(self, binary: bytes, *exports: str) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        with LOCK:
            try:
                self._tracker = builder.link(_linker(), f"library{next(_library_numbers)}")
            except RuntimeError as error:
                raise DeviceError(f"cannot load the code of {', '.join(exports)}: {error}") from None

    def address(self, name: str) -> int:
        return int(self._tracker[name])


class LoadedKernel:
    """A kernel that can be called at `address` for as long as this object lives."""

    def __init__(self, code: KernelCode) -> None:
        self.code = code
        self._library = Library(code.binary, code.name)
        self.address = self._library.address(code.name)


def build_object(source: str, target: Target | None = None) -> bytes:
    """Object code from LLVM IR, for `target` or else for any CPU of this machine's architecture."""
    with LOCK:
        return bytes(_machine(target).emit_object(llvm.parse_assembly(source)))


def _machine(target: Target | None = None) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = target.triple if target else llvm.get_process_triple()
    create = llvm.Target.from_triple(triple).create_target_machine
    if target:
        features = ",".join(f"+{name}" for name in target.features)
        return create(cpu=target.model, features=features, reloc="pic", codemodel="small")
    # Every new process builds the pool. Level 0 takes 10 ms and not 50, and costs a step a few nanoseconds.
    return create(opt=0, reloc="pic", codemodel="small")


@cache
def _linker() -> Any:
    # JITLink keeps an object's sections together. The older linker can put them out of each other's reach.
    return llvm.create_lljit_compiler(_machine(), use_jit_link=True, suppress_errors=True)
