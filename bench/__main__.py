"""The benchmark's command line."""

import argparse
import json
import logging
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import laps, machine, page, table
from bench.harness.chart import race_chart
from bench.harness.race import race
from bench.harness.result import Result
from bench.studies import (
    ablation,
    cuda_counts,
    decode,
    export_start,
    growth,
    linear_algebra,
    llama,
    llama_memory,
    loops,
    matmul,
    memory,
    named_sizes,
    neighbour,
    onnx_start,
    overheads,
    published,
    quantized,
    quantized_matmul,
    scale,
    server,
    sessions,
    stalls,
    startup,
    tolerance,
)
from bench.workloads import catalogue, counted, matvec, models
from bench.workloads.calibrated import SUBJECTS
from bench.workloads.quantized import MODELS as QUANTIZED
from bench.workloads.quantized import minilm_file
from bench.workloads.workload import RUNNERS

ROUNDS = 9
DEFAULT_STUDIES = (
    "quantized",
    "llama",
    "llama_memory",
    "loops",
    "linear_algebra",
    "sessions",
    "export_start",
    "cuda_counts",
)


class Section(NamedTuple):
    text: str
    figures: Any
    """For `--json`."""
    failed: bool = False
    chart: str | None = None
    """As SVG, for `--write`."""
    details: str = ""
    """The figures behind those of `text`. They are printed, but a page keeps one table for each claim."""


def main() -> int:
    options = _parse()
    # Otherwise ONNX Runtime's quantiser sets logging up, and prints a line for each node.
    logging.basicConfig(level=logging.ERROR)
    host = machine.describe()
    names = [name for name in STUDIES if name in options.names]
    if options.workloads and not _TAKE_WORKLOADS & set(names):
        names.insert(0, "workloads")
    if options.quantized and "quantized" not in names:
        names.append("quantized")
    sections = {}
    for name in names:
        sections[name] = section = STUDIES[name](options)
        print(*filter(None, (section.text, section.details)), sep="\n\n", end="\n\n", flush=True)
        if options.write:  # At once, so that a later section's failure loses nothing.
            command = f"    {_command(name, options)}  # on {host.processor}"
            page.write(options.write, name, f"{command}\n\n{section.text}", section.chart)
            page.write(options.write, "machine", str(host))
    print(host)
    if options.json:
        report = {"machine": host._asdict()} | {name: section.figures for name, section in sections.items()}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return any(section.failed for section in sections.values())


def _command(name: str, options: argparse.Namespace) -> str:
    """What runs that section alone, as it was just run."""
    words = [name, *options.workloads * (name in _TAKE_WORKLOADS)]
    words += options.quantized * (name == "quantized")
    words += ["--models", *options.models] * (name == "tolerance" and options.models != list(SUBJECTS))
    words += ["--graphs", *options.graphs] * (
        name == "cuda_counts" and options.graphs != list(counted.SOURCES)
    )
    words += ["--kernel", options.kernel] * (name == "cuda_counts" and bool(options.kernel))
    words += ["--runners", *options.runners] * (options.runners != RUNNERS)
    words += ["--rounds", str(options.rounds)] * (options.rounds != ROUNDS)
    words += ["--turn", str(options.turn)] * (options.turn is not None)
    return f"make bench ARGS={shlex.quote(shlex.join(words))}"


def _races(options: argparse.Namespace) -> Section:
    """the race, on the workloads named beside it or else on all of them and three models"""
    races = {}
    for name in options.workloads or [*catalogue.WORKLOADS, *matvec.WORKLOADS, *models.RACED]:
        print(f"racing on {name}", file=sys.stderr)
        races[name] = race(name, options.runners, options.rounds, options.turn or 0.1)
    parts = table.standings(races, options.runners), table.LEGEND, *table.footnotes(races)
    section = _timed("\n\n".join(parts), races)
    return section._replace(chart=race_chart(races), details=table.rooflines(races))


def _published(options: argparse.Namespace) -> Section:
    """float32 ONNX models against ONNX Runtime, OpenVINO and greedy fusion: those named beside it, or else seven"""
    names = options.workloads or published.NAMES
    races = published.measure(names, options.runners, options.rounds, options.turn or 0.1)
    return _timed(published.markdown(races), races)._replace(details=table.rooflines(races))


def _quantized(options: argparse.Namespace) -> Section:
    """quantised ONNX models against ONNX Runtime and OpenVINO: those named beside it, or else all"""
    names = options.quantized or list(QUANTIZED)
    races = quantized.measure(names, options.runners, options.rounds, options.turn or 0.2)
    errors = {name: quantized.quantization_error(name) for name in names}
    return _timed(quantized.markdown(races, errors), races)


def _tolerance(options: argparse.Namespace) -> Section:
    """time against error under tolerances, beside the peers' quantised files, on the --models"""
    subjects = {name: SUBJECTS[name] for name in options.models}
    curves = tolerance.measure(subjects, options.runners, (options.rounds + 1) // 2, options.turn or 0.2)
    figures = {name: [asdict(point) for point in points] for name, points in curves.items()}
    return Section(tolerance.markdown(curves), figures, chart=tolerance.chart(curves))


def _loops(options: argparse.Namespace) -> Section:
    """NumPy programs with loops against numba and JAX, and an ONNX LSTM against ONNX Runtime"""
    print("racing on loops", file=sys.stderr)
    return _races_in_process(options, loops.measure)


def _linear_algebra(options: argparse.Namespace) -> Section:
    """programs that are written with `inv` against NumPy and JAX, and per-sample gradients against JAX"""
    print("racing on linear algebra", file=sys.stderr)
    return _races_in_process(options, linear_algebra.measure, linear_algebra.measure_gradients)


def _sessions(options: argparse.Namespace) -> Section:
    """the optimised MiniLM and a piper voice, through InferenceSession against ONNX Runtime's"""
    print("racing on sessions", file=sys.stderr)
    return _races_in_process(options, sessions.measure)


def _races_in_process(options: argparse.Namespace, *races: Callable[..., dict[str, laps.Lap]]) -> Section:
    tables = [measure(max((options.rounds + 1) // 2, 1), options.turn or 0.1) for measure in races]
    figures = {name: asdict(lap) for each in tables for name, lap in each.items()}
    return Section("\n\n".join(map(laps.markdown, tables)), figures)


def _ablation(options: argparse.Namespace) -> Section:
    """what each layer of the search buys, on the workloads named beside it or else on all"""
    names = options.workloads or list(catalogue.GRAPH_SOURCES)
    ablations = ablation.measure(names, options.rounds, options.turn or 0.03)
    return _timed(f"{ablation.markdown(ablations)}\n\n{ablation.LEGEND}", ablations)


def _startup(options: argparse.Namespace) -> Section:
    """zyxc's cold compile and warm start"""
    print("timing start-up", file=sys.stderr)
    figures = startup.measure(catalogue.GRAPHS / "minilm.json")
    return Section(table.markdown(["minilm", "median"], figures.rows()), asdict(figures))


def _onnx_start(options: argparse.Namespace) -> Section:
    """the first result of the published MiniLM against the peers', cold and warm, and a large file's memory"""
    print("timing first results", file=sys.stderr)
    figures = onnx_start.measure(minilm_file(), (options.rounds + 2) // 2)
    return Section(onnx_start.markdown(figures), asdict(figures))


def _export_start(options: argparse.Namespace) -> Section:
    """the first result of MiniLM as an exported C program, against Python with ONNX Runtime"""
    print("timing an exported program's first result", file=sys.stderr)
    figures = export_start.measure(minilm_file(), max(options.rounds, 1))
    return Section(export_start.markdown(figures), asdict(figures), failed=not figures.is_right)


def _stalls(options: argparse.Namespace) -> Section:
    """the compiles that new shapes cause, in transformers' generate(), in eager mode and with wait=False"""
    figures = stalls.measure(max(options.rounds, 1))
    return Section(stalls.markdown(figures), asdict(figures))


def _overheads(options: argparse.Namespace) -> Section:
    """the costs of tracing, of a cached jit call and of an import"""
    print("timing overheads", file=sys.stderr)
    libraries = [library for library in overheads.LIBRARIES if library in options.runners]
    figures = overheads.measure(libraries, repeats=max(options.rounds, 1))
    return Section(table.markdown(["median", *libraries], overheads.rows(figures, libraries)), figures)


def _scale(options: argparse.Namespace) -> Section:
    """the time and memory of large compiles, and of long attention"""
    compiles, attentions = scale.measure()
    figures = {"compiles": list(map(asdict, compiles)), "attention": list(map(asdict, attentions))}
    return Section(scale.markdown(compiles, attentions), figures)


def _growth(options: argparse.Namespace) -> Section:
    """CPU time and memory at the usual size of each kind of job, and at ten times that"""
    pairs = growth.measure()
    return Section(growth.markdown(pairs), [run._asdict() for pair in pairs for run in pair])


def _sizes(options: argparse.Namespace) -> Section:
    """plans with named sizes against plans for one size"""
    figures = named_sizes.measure(max(options.rounds, 1), options.turn or 0.05)
    text = table.markdown(named_sizes.HEADER, named_sizes.rows(figures))
    return Section(text, [figure._asdict() for figure in figures])


def _matmul(options: argparse.Namespace) -> Section:
    """single matmuls in the shapes of real models, and MiniLM in bfloat16"""
    print("racing on matmuls", file=sys.stderr)
    rounds, turn = (options.rounds + 1) // 2, options.turn or 0.015
    races = matmul.measure(options.runners, rounds, turn)
    precisions = matmul.measure_precisions(rounds, 4 * turn) if "zyxc" in options.runners else {}
    section = _timed(matmul.markdown(races, precisions), races | {"minilm": precisions})
    return section._replace(
        details=table.standings(races, [r for r in options.runners if r in matmul.RUNNERS])
    )


def _quantized_matmul(options: argparse.Namespace) -> Section:
    """single matmuls in int8, and with weights in blocks of 8 and of 4 bits"""
    print("racing on quantised matmuls", file=sys.stderr)
    races = quantized_matmul.measure(options.runners, (options.rounds + 1) // 2, options.turn or 0.03)
    return _timed(quantized_matmul.markdown(races), races)


def _decode(options: argparse.Namespace) -> Section:
    """generating text against transformers, with weights that it downloads"""
    print("racing on decoding", file=sys.stderr)
    figures = decode.measure(max(options.rounds, 1))
    return Section(decode.markdown(figures), asdict(figures))


def _llama(options: argparse.Namespace) -> Section:
    """SmolLM2 in three GGUF formats against llama.cpp, if `llama-bench` is on the PATH"""
    runs = llama.measure(*llama.download(), rounds=(options.rounds + 1) // 2)
    is_right = all(each.is_right for run in runs.values() for each in run.divergences.values())
    return Section(llama.markdown(runs), {format: asdict(run) for format, run in runs.items()}, not is_right)


def _llama_memory(options: argparse.Namespace) -> Section:
    """the memory of SmolLM2's weights in int4 against float32"""
    checkpoint, _ = llama.download()
    figures = llama_memory.measure(checkpoint)
    return Section(
        llama_memory.markdown(figures), {format: each._asdict() for format, each in figures.items()}
    )


def _first_call(options: argparse.Namespace) -> Section:
    """torch.compile's first call with empty caches, on the models named beside it or else on all"""
    figures = models.first_calls(options.workloads or models.NAMES, options.runners)
    return Section(models.markdown(figures), figures)


def _memory(options: argparse.Namespace) -> Section:
    """the peak memory of saved models against their peers', on those named beside it or else on three"""
    peaks = memory.measure(options.workloads or models.RACED)
    return Section(memory.markdown(peaks), peaks)


def _neighbour(options: argparse.Namespace) -> Section:
    """two threads against one beside a busy process, on the workloads named beside it or else on four"""
    names = options.workloads or neighbour.NAMES
    figures = neighbour.measure(names, max(options.rounds, 1), options.turn or 0.2)
    return Section(neighbour.markdown(figures), figures)


def _server(options: argparse.Namespace) -> Section:
    """a team server's look-ups, a new client's wait for a plan, and the server's memory"""
    print("loading a server", file=sys.stderr)
    batches = max(round(server.BATCHES * options.rounds / ROUNDS), 1)
    figures = server.measure(catalogue.GRAPHS / "minilm.json", batches, newcomers=max(options.rounds, 1))
    return Section(server.markdown("minilm", figures), asdict(figures))


def _cuda_counts(options: argparse.Namespace) -> Section:
    """the sectors, bank conflicts and occupancy of the CUDA kernels of the --graphs, counted without a GPU"""
    if not cuda_counts.can_count():
        return Section("CUDA kernels are not counted: that needs Linux, g++ and NVRTC.", {})
    counts = cuda_counts.measure(options.graphs, options.kernel)
    print(cuda_counts.listing(counts), end="\n\n")
    return Section(cuda_counts.summary(counts), {name: list(map(asdict, x)) for name, x in counts.items()})


STUDIES: dict[str, Callable[[argparse.Namespace], Section]] = {
    "workloads": _races,
    "published": _published,
    "quantized": _quantized,
    "tolerance": _tolerance,
    "loops": _loops,
    "linear_algebra": _linear_algebra,
    "sessions": _sessions,
    "startup": _startup,
    "onnx_start": _onnx_start,
    "export_start": _export_start,
    "stalls": _stalls,
    "overheads": _overheads,
    "ablation": _ablation,
    "matmul": _matmul,
    "quantized_matmul": _quantized_matmul,
    "scale": _scale,
    "growth": _growth,
    "decode": _decode,
    "llama": _llama,
    "llama_memory": _llama_memory,
    "sizes": _sizes,
    "first_call": _first_call,
    "memory": _memory,
    "neighbour": _neighbour,
    "server": _server,
    "cuda_counts": _cuda_counts,
}
"""Each one's docstring is its help."""
_TAKE_WORKLOADS = {"workloads", "published", "ablation", "first_call", "memory", "neighbour"}


def _timed(text: str, timings: Mapping[str, Mapping[str, Result]]) -> Section:
    figures = {
        name: {runner: {"seconds": r.seconds, "share": r.share, **asdict(r)} for runner, r in results.items()}
        for name, results in timings.items()
    }
    return Section(text, figures, any(r.failure for results in timings.values() for r in results.values()))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Races zyxc against its peers, each on all the cores that this process may use. "
        f"Without a name, it runs the workloads that need no download, and {', '.join(DEFAULT_STUDIES)}. "
        "The exit status is 1 if a runner crashes or is wrong.",
    )
    parser.add_argument(
        "names",
        nargs="*",
        type=_name,
        default=[*catalogue.WORKLOADS, *matvec.WORKLOADS, *DEFAULT_STUDIES],
        metavar="NAME",
        help=f"a workload: any of {', '.join((*catalogue.WORKLOADS, *catalogue.LARGE))} (those that start with hf_ or "
        "onnx_, and the quantised ones, download a model), or the path of a graph.json of the same "
        "ops. Or a study: " + "; ".join(f"{name}, for {study.__doc__}" for name, study in STUDIES.items()),
    )
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS, help="only these")
    parser.add_argument(
        "--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS), help="only these, under tolerances"
    )
    parser.add_argument(
        "--graphs",
        nargs="+",
        type=_counted_graph,
        default=list(counted.SOURCES),
        metavar="GRAPH",
        help=f"only these, in cuda_counts: any of {', '.join(counted.SOURCES)}, or a graph.json or an ONNX file",
    )
    parser.add_argument(
        "--kernel",
        default="",
        metavar="TEXT",
        help="only the kernels with this in their names, in cuda_counts",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=ROUNDS,
        help=f"turns for each runner (default {ROUNDS}); 0 only checks results",
    )
    parser.add_argument(
        "--turn", type=float, metavar="SECONDS", help="the length of a turn (default 0.1; less in a study)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure there too")
    parser.add_argument(
        "--write",
        type=Path,
        metavar="PAGE",
        help="rewrite the tables, the chart and the hardware in that Markdown page, such as docs/performance.md",
    )
    options = parser.parse_args()
    if options.write and not options.write.is_file():
        parser.error(f"--write: there is no page {options.write}")
    if options.write and options.rounds < 1:
        parser.error("--write needs timings, and so at least one round")
    options.quantized = [name for name in options.names if name in QUANTIZED]
    options.workloads = [name for name in options.names if name not in (*STUDIES, *QUANTIZED)]
    return options


def _name(name: str) -> str:
    if name not in (*STUDIES, *catalogue.WORKLOADS, *catalogue.LARGE) and not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name!r} is neither a workload nor a file")
    return name


def _counted_graph(name: str) -> str:
    if name not in counted.SOURCES and not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name!r} is neither a counted graph nor a file")
    return name


if __name__ == "__main__":
    sys.exit(main())
