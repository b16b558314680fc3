"""Compiles an .onnx file. If the cache has its translation and its plan, nothing here imports the onnx package."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from zyxc._api.compiler import Compiler, bind_weights
from zyxc._api.program import Program, program_of
from zyxc._plans.source import start_daemon
from zyxc._precision.tolerance import ErrorBudget
from zyxc.compiler.ir.errors import DeviceError
from zyxc.onnx._beyond_plan import allow_calls_beyond
from zyxc.onnx._outline import ModelFile, reading
from zyxc.onnx._translation_cache import TranslationCache
from zyxc.onnx._unsupported import UnsupportedModelError


def compile_file(
    source: Path | bytes | ModelFile,
    sizes: Mapping[str, int | Sequence[int]],
    compiler: Compiler,
    error_budget: ErrorBudget | None = None,
    one_plan: bool = False,
    fallback: bool = False,
) -> Program:
    """With `one_plan`, a branch on a size keeps one side, and a model that needs a call is refused."""
    with reading(source) as (outline, finish):
        is_plain = error_budget is None and not compiler.rules and isinstance(sizes, Mapping)
        cache = TranslationCache(outline, (dict(sizes), one_plan)) if is_plain else None
        record = cache.recall() if cache else None
        if record and (answer := compiler.find(record.hash)):
            program = program_of(answer[0], record.attachment(answer[1]))
            with suppress(DeviceError):  # A plan for another machine is only saved.
                program._load()
            if file := record.completed(finish()):
                program = bind_weights(program, constants := record.constants(file.held))
                allow_calls_beyond(program, file, constants, sizes, compiler)
                return program
        start_daemon(compiler.server)
        from zyxc.onnx._deferred import compile_model  # While the daemon starts.
        from zyxc.onnx._translate import open_model

        file = finish()
    try:
        return compile_model(open_model(file), file.place, sizes, compiler, error_budget, one_plan, cache)
    except UnsupportedModelError as error:
        if not fallback:
            raise
        if error_budget is not None:
            raise type(error)(f"{error}; with a tolerance, nothing runs in ONNX Runtime") from None
        cause = error
    from zyxc.onnx._fallback.program import program_in_parts

    return program_in_parts(file, sizes, compiler, cause)
