"""`modeltool bench`. For ONNX files it imports no torch."""

import functools
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Unpack

import numpy as np

from modeltool.backends.deployed import call_to_time
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.onnxruntime.operator_times import OperatorTime, operator_times
from modeltool.backends.table import native_backend, open_runner, parse_backends, require, runs, runs_checkpoints
from modeltool.core.cpu import this_cpu
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.messages import progress
from modeltool.core.report import Report, with_warnings
from modeltool.load.generative import is_genai, open_genai
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel
from modeltool.options.groups import BenchOptions
from modeltool.options.keywords import BenchKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import ModelSource
from modeltool.stages.source.opening import open_model
from modeltool.verify.generation.speed import times_of, token_times
from modeltool.verify.memory import peak_memory
from modeltool.verify.timing import every_run, speed_up

_PROFILED = "onnxruntime:"


@dataclass(frozen=True)
class Timing:
    """Latency includes copying the inputs to the device, and the outputs back."""

    model: str
    backend: str
    batch_size: int
    threads: int
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    throughput: float  # samples a second
    peak_host_bytes: int | None
    peak_gpu_bytes: int | None
    speedup: float | None  # over the first row of this batch size and thread count
    speedup_spread: tuple[float, float] | None  # the middle half of the rounds
    operators: tuple[OperatorTime, ...] = ()  # on request
    tokens_per_second: float | None = None  # of a generative model, whose latencies are those of one new token
    first_token_ms: float | None = None


@dataclass(frozen=True, kw_only=True)
class BenchReport(Report):
    """A timing for each model, backend, batch size and thread count."""

    cpu: str
    tf32: bool
    results: tuple[Timing, ...]


@with_warnings
def bench(model: ModelSource, other: ModelSource | None = None, **options: Unpack[BenchKeywords]) -> BenchReport:
    """Latency, throughput and memory on seeded inputs, for each batch size and thread count."""
    settings = parse_settings(options, BenchKeywords)
    chosen = settings.bench
    named = parse_backends(chosen.backends)
    if is_genai(model) or is_genai(other):
        return BenchReport(
            cpu=str(this_cpu()), tf32=False, results=_of_folders([model, other][: 1 + bool(other)], chosen)
        )
    models = [open_model(source, settings) for source in (model, other) if source is not None]
    models = [getattr(opened, "whole", None) or opened for opened in models]
    entrants = []
    for entrant in models:
        fitting = [backend for backend in named if runs(backend, entrant)]
        if named and not fitting:
            raise InputError(f"'{entrant.label}' runs on none of {', '.join(named)}. Export it, or change --backends.")
        entrants += [(entrant, backend) for backend in fitting or [native_backend(entrant, chosen.device)]]
    if unused := set(named) - {backend for _, backend in entrants}:
        raise InputError(f"No model here runs on {min(unused)}. Export the checkpoint first, or change --backends.")
    if chosen.operators and not any(backend.startswith(_PROFILED) for _, backend in entrants):
        raise InputError("--operators profiles ONNX Runtime, and no model here runs in it. Pass an ONNX file.")
    for _, backend in entrants:
        require(backend)
    fixed = next(
        filter(
            None, (fixed_batch(model.input_specs) for model in models if isinstance(model, OnnxModel | LiteRtModel))
        ),
        None,
    )
    fixed = 1 if any(opened.manifest.inner for opened in models) else fixed
    if fixed and set(chosen.batch_size) - {fixed}:
        is_litert = any(isinstance(model, LiteRtModel) for model in models)
        remedy = "Leave out --batch-size" if is_litert else "Export it without --static-batch"
        raise InputError(f"The model's batch size is fixed at {fixed}. {remedy}.")
    cases = list(product(chosen.batch_size or [fixed or 1], chosen.threads or [this_cpu().cores]))
    results = [row for size, threads in progress(cases, "Timing") for row in _case(entrants, size, threads, chosen)]
    return BenchReport(cpu=str(this_cpu()), tf32=chosen.tf32, results=tuple(results))


def _of_folders(sources: list[Any], options: BenchOptions) -> tuple[Timing, ...]:
    is_plain = options.device == "cpu" and {*options.batch_size, *options.backends} <= {1, GenaiGenerator.backend}
    if options.operators or not is_plain or not all(map(is_genai, sources)):
        raise InputError(
            "A folder for onnxruntime-genai is timed alone or beside another, with --threads and --seconds."
        )
    rows = []
    for threads in options.threads or [this_cpu().cores]:
        generators: list[GenaiGenerator] = []

        def start(source: Any, threads: int = threads, generators: list[GenaiGenerator] = generators) -> None:
            generators.append(GenaiGenerator(open_genai(source), threads))
            times_of(generators[-1])

        memory = [peak_memory(functools.partial(start, source), GenaiGenerator.backend) for source in sources]
        times = token_times(generators, options.seconds)
        turns = np.median(times[..., 1:], axis=2)
        for at, generator in enumerate(generators):
            later, speed = times[:, at, 1:].ravel(), speed_up(turns[:, 0], turns[:, at])
            p50, p90, p99 = map(float, np.percentile(later, [50, 90, 99]))
            rate, (ratio, spread) = 1000 / float(later.mean()), (speed.ratio, speed.spread) if at else (None, None)
            row = Timing(
                generator.model.label,
                generator.backend,
                1,
                threads,
                len(later),
                p50,
                p90,
                p99,
                rate,
                *memory[at],
                ratio,
                spread,
            )
            rows.append(replace(row, tokens_per_second=rate, first_token_ms=float(np.median(times[:, at, 0]))))
    return tuple(rows)


def _inputs(model: Any, entrants: list[tuple[Any, str]], size: int) -> Arrays:
    specs = model.inputs.tensors or next((other.inputs.tensors for other, _ in entrants if other.inputs.tensors), ())
    if not specs:
        raise InputError(f"The input shape of '{model.label}' is not known. Pass it, as in --input-shape 1x3x224x224.")
    return seeded_inputs(specs, None if model.manifest.inner else size, 0)


def _case(entrants: list[tuple[Any, str]], size: int, threads: int, options: BenchOptions) -> list[Timing]:
    calls, memory = [], []

    def start(model: Any, backend: str, inputs: Arrays) -> None:
        calls.append(call_to_time(open_runner(model, backend, tf32=options.tf32, threads=threads), inputs))
        calls[-1]()
        calls[-1]()  # ONNX Runtime plans its memory anew after the first run

    for model, backend in entrants:
        host, gpu = peak_memory(functools.partial(start, model, backend, _inputs(model, entrants, size)), backend)
        loaded = sum(parameter.nbytes for parameter in model.module.parameters()) if runs_checkpoints(backend) else 0
        memory.append((None if host is None else host + loaded, gpu))
    runs = every_run(calls, options.seconds)
    turns, rows = np.median(runs, axis=2), []
    for at, (model, backend) in enumerate(entrants):
        times, speed = runs[:, at].ravel(), speed_up(turns[:, 0], turns[:, at])
        p50, p90, p99 = map(float, np.percentile(times, [50, 90, 99]))
        ratio, spread = (speed.ratio, speed.spread) if at else (None, None)
        rate = 1000 * size / float(times.mean())
        row = Timing(model.label, backend, size, threads, len(times), p50, p90, p99, rate, *memory[at], ratio, spread)
        if options.operators and backend.startswith(_PROFILED):
            inputs, device = _inputs(model, entrants, size), backend.removeprefix(_PROFILED)
            row = replace(row, operators=operator_times(model, inputs, device, threads))
        rows.append(row)
    return rows
