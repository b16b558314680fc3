"""`InferenceSession`: ONNX Runtime's interface, over zyxc's plans."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from zyxc._api.compiler import Compiler
from zyxc._api.targets import AUTO
from zyxc.compiler.ir.errors import BadIndexError, BadInputError, BadTypeError, BadValueError
from zyxc.compiler.ir.typecheck.messages import unknown
from zyxc.compiler.options import Numerics, Options
from zyxc.onnx._dimensions import SizeChoices, shape_env_of
from zyxc.onnx._model_file import Model
from zyxc.onnx._outline import DAMAGED, ModelFile
from zyxc.onnx._session.errors import as_kind
from zyxc.onnx._session.feeds import FeedReader
from zyxc.onnx._session.initialisers import replacements
from zyxc.onnx._session.metadata import ModelMetadata, NodeArg, metadata_of, outputs_of
from zyxc.onnx._session.options import CUDA, Providers, SessionOptions, choose_providers, threads_of
from zyxc.onnx._session.plans import SessionPlans
from zyxc.onnx._session.runtime_options import check_run_options, empty_session, is_onnx_runtimes
from zyxc.runtime.host.targets import chosen_threads


class InferenceSession:
    """Takes the place of ONNX Runtime's. No size is out of range, and any number of threads may call `run`.

    Args:
        path_or_bytes: The model.
        sess_options: A `SessionOptions`, of zyxc or of ONNX Runtime.
        providers: With `CUDAExecutionProvider`, plans may use the first GPU. Otherwise they use the CPU.
        provider_options: Only a `device_id` is read, which must be 0. ONNX Runtime's other keywords mean nothing here.
        fallback, server, numerics, budget: As for `zyxc.compile`.
        sizes: The ranges of the first plan, and the values that it is tuned for, as for `zyxc.compile`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        fallback: bool = True,
        server: str | None = None,
        numerics: Numerics = "default",
        budget: float = 3.0,
        sizes: SizeChoices | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise BadTypeError(f"a model must be a path or bytes, not {type(path_or_bytes).__name__}")
        self._options = SessionOptions() if sess_options is None else sess_options
        self._threads = threads_of(self._options)
        self._fallback, self._server, self._search = fallback, server, Options(numerics, budget)
        # Optimum reads this member of ONNX Runtime's sessions.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._file, self._model = _open(
            path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes), self._options
        )
        self._feeds = FeedReader(self._model.proto)
        self._output_names = [x.name for x in self._model.proto.graph.output]
        names = shape_env_of(self._feeds.inputs, sizes or {}).sizes
        overrides = self._options._sizes if isinstance(self._options, SessionOptions) else {}
        self._sizes = {**{name: size for name, size in overrides.items() if name in names}, **(sizes or {})}
        self._providers: list[str] = []
        self.set_providers(providers, provider_options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them if there are no names."""
        inputs = self._feeds.read(input_feed)
        for name in output_names or ():
            if name not in self._output_names:
                raise as_kind(BadValueError(unknown("output", name, self._output_names)), "InvalidArgument")
        with self._working():
            if run_options is not None and is_onnx_runtimes(run_options):
                check_run_options(run_options)
            outputs = self._plans.run(inputs)
        return [outputs[name] for name in output_names or self._output_names]

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each input that has no initialiser."""
        return [NodeArg._of(x) for x in self._feeds.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a call may leave out."""
        return [NodeArg._of(x) for x in self._feeds.overridable]

    def get_outputs(self) -> list[NodeArg]:
        return outputs_of(self._model.proto)

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(self._model.proto)

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        """ONNX Runtime's names for the devices that the plans may use."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {"device_id": "0"} if name == CUDA else {} for name in self._providers}

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """Compiles the model again, if that changes its devices."""
        if (chosen := choose_providers(providers, provider_options or ())) != self._providers:
            compiler = Compiler((AUTO if CUDA in chosen else "cpu",), self._search, self._server)
            with self._working():
                self._plans = SessionPlans(self._file, self._model, self._sizes, compiler, self._fallback)
            self._providers = chosen

    @property
    def _sess(self) -> Any:
        """Optimum wraps this in an `IOBinding` even on a CPU, where it binds nothing, and only ONNX Runtime's will do.

        It has none of the model's inputs or outputs, so to bind one is an error.
        """
        return empty_session()._sess

    @contextmanager
    def _working(self) -> Iterator[None]:
        """With the session's threads, and with ONNX Runtime's kinds of error."""
        token = chosen_threads.set(self._threads)
        try:
            yield
        except BadInputError as error:
            kind = "InvalidArgument" if isinstance(error, BadIndexError) else "Fail"
            raise as_kind(error, kind) from error.__cause__
        finally:
            chosen_threads.reset(token)


def _open(source: Path | bytes, options: Any) -> tuple[ModelFile, Model]:
    """It holds all the weights, since a wider plan may be made when the files have changed."""
    try:
        file = ModelFile.read(source)
        try:
            model = Model.parse(file)
            if arrays := replacements(options, model.proto.graph):
                model = model.with_initialisers(arrays)
                file = replace(file, outline=model.proto.SerializeToString())
            return file, model.holding_external()
        except BadInputError as error:
            raise error.at(file.place) from None
    except BadInputError as error:
        is_absent = isinstance(source, Path) and not os.path.exists(source)  # noqa: PTH110
        kind = "NoSuchFile" if is_absent else "InvalidProtobuf" if DAMAGED in str(error) else "Fail"
        raise as_kind(error, kind) from None
