"""`SessionOptions`, and what a session makes of them and of its providers."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from zyxc._api.targets import working_targets
from zyxc.compiler.ir.errors import BadTypeError, BadValueError
from zyxc.runtime.host.targets import MAX_THREADS

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, dict[Any, Any]]] | None


class SessionOptions:
    """Takes the place of ONNX Runtime's. Its other settings may be read and set, and mean nothing here."""

    intra_op_num_threads: int = 0
    """The number of threads. With 0 it is `ZYXC_THREADS`, or else one for each usable core."""

    def __init__(self) -> None:
        self.inter_op_num_threads = self.log_verbosity_level = self.execution_mode = self.execution_order = 0
        self.graph_optimization_level, self.log_severity_level = 99, -1
        self.enable_cpu_mem_arena = self.enable_mem_pattern = self.enable_mem_reuse = True
        self.use_per_session_threads = True
        self.enable_profiling = self.use_deterministic_compute = False
        self.logid = self.optimized_model_filepath = self.profile_file_prefix = ""
        self._entries: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._shared: dict[str, Any] = {}
        self._external: dict[str, Any] = {}

    def add_initializer(self, name: str, value: Any) -> None:
        """An array or an `OrtValue` that takes the place of an initialiser, if the model has it."""
        self._shared[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """They take the place of initialisers that the model must have, whose files need not exist."""
        if len(names) != len(values):
            raise BadValueError(f"there are {len(names)} names for {len(values)} values")
        self._external.update(zip(names, values, strict=True))

    def register_custom_ops_library(self, path: str) -> None:
        raise BadValueError(f"zyxc loads no library of custom ops, so a model that needs {path} cannot run")

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Makes the first plan for this value of a symbolic dimension, if the model has it."""
        self._sizes[name] = value

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self._entries[key]


def threads_of(options: Any) -> int:
    """Of our options or of ONNX Runtime's. 0 stands for the default."""
    threads = getattr(options, "intra_op_num_threads", None)
    if not isinstance(threads, Integral):
        raise BadTypeError("sess_options must be a SessionOptions, whose intra_op_num_threads is an integer")
    return min(max(int(threads), 0), MAX_THREADS)


def choose_providers(providers: Providers, provider_options: Sequence[Mapping[Any, Any]]) -> list[str]:
    """Those that the session uses. As in ONNX Runtime, one that is not available is passed over with a warning."""
    if isinstance(providers, str) or not isinstance(providers, Iterable | None):
        raise BadValueError("providers must be a sequence of names, or of pairs of a name and its options")
    providers = list(providers or ())
    names = [x[0] if isinstance(x, tuple) else x for x in providers]
    before_cpu = names[: names.index(CPU)] if CPU in names else names
    has_gpu = CUDA in before_cpu and any(target.device == "cuda" for target in working_targets())
    settings = dict(zip(names, provider_options, strict=False)) | dict(
        x for x in providers if isinstance(x, tuple)
    )
    if has_gpu and str(device := settings.get(CUDA, {}).get("device_id", 0)) != "0":
        raise BadValueError(
            f"zyxc uses the first GPU, not device {device}: choose it with CUDA_VISIBLE_DEVICES"
        )
    chosen = [CUDA, CPU] if has_gpu else [CPU]
    if absent := [str(name) for name in before_cpu if name not in chosen]:
        warnings.warn(f"zyxc cannot use {' or '.join(absent)} here, and uses {chosen[0]}", stacklevel=1)
    return chosen
