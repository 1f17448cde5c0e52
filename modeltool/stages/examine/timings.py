"""Timing models in turns. For exported ones it imports no torch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from modeltool.backends.deployed import call_to_time
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.onnxruntime.operator_times import OperatorTime, operator_times
from modeltool.backends.table import native_backend, open_runner, parse_backends, require, runs
from modeltool.core.cpu import this_cpu
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.messages import progress
from modeltool.core.model import Model, narrowed
from modeltool.load.generative import GenaiModel
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import BenchOptions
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


def time_calls(models: Sequence[Model], chosen: BenchOptions) -> tuple[Timing, ...]:
    """A timing for each model, backend, batch size and thread count."""
    named = parse_backends(chosen.backends)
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
    fixed = _fixed_batch(models, chosen)
    cases = list(product(chosen.batch_size or [fixed or 1], chosen.threads or [this_cpu().cores]))
    return tuple(row for size, threads in progress(cases, "Timing") for row in _case(entrants, size, threads, chosen))


def _fixed_batch(models: Sequence[Model], options: BenchOptions) -> int | None:
    """The one batch size that some model takes, if that is so. Any other that was asked for is refused."""
    for model in models:
        fixed = 1 if model.manifest.inner else fixed_batch(model.input_specs)
        if fixed and set(options.batch_size) - {fixed}:
            can_be_free = isinstance(model, OnnxModel) and not model.manifest.inner
            remedy = "Export it without --static-batch" if can_be_free else "Leave out --batch-size"
            raise InputError(f"The model's batch size is fixed at {fixed}. {remedy}.")
        if fixed:
            return fixed
    return None


def time_tokens(models: Sequence[Model], options: BenchOptions) -> tuple[Timing, ...]:
    """A timing of one new token for each model and thread count."""
    parse_backends(options.backends)
    is_plain = options.device == "cpu" and {*options.batch_size, *options.backends} <= {1, GenaiGenerator.backend}
    if options.operators or not is_plain or not all(model.generates for model in models):
        raise InputError(
            "A folder for onnxruntime-genai is timed alone or beside another, with --threads and --seconds."
        )
    rows = []
    for threads in options.threads or [this_cpu().cores]:
        generators: list[GenaiGenerator] = []

        def start(model: Model, threads: int = threads, generators: list[GenaiGenerator] = generators) -> None:
            generators.append(GenaiGenerator(narrowed(model, GenaiModel), threads))
            times_of(generators[-1])

        memory = [peak_memory(functools.partial(start, model), GenaiGenerator.backend) for model in models]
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


def _inputs(model: Model, entrants: list[tuple[Model, str]], size: int) -> Arrays:
    specs = model.inputs.tensors or next((other.inputs.tensors for other, _ in entrants if other.inputs.tensors), ())
    if not specs:
        raise InputError(f"The input shape of '{model.label}' is not known. Pass it, as in --input-shape 1x3x224x224.")
    return seeded_inputs(specs, None if model.manifest.inner else size, 0)


def _case(entrants: list[tuple[Model, str]], size: int, threads: int, options: BenchOptions) -> list[Timing]:
    calls, memory = [], []

    def start(model: Model, backend: str, inputs: Arrays) -> None:
        calls.append(call_to_time(open_runner(model, backend, tf32=options.tf32, threads=threads), inputs))
        calls[-1]()
        calls[-1]()  # ONNX Runtime plans its memory anew after the first run

    for model, backend in entrants:
        host, gpu = peak_memory(functools.partial(start, model, backend, _inputs(model, entrants, size)), backend)
        loaded = 0 if model.is_exported else _parameter_bytes(model)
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
            row = replace(row, operators=operator_times(narrowed(model, OnnxModel), inputs, device, threads))
        rows.append(row)
    return rows


def _parameter_bytes(model: Model) -> int:
    from modeltool.load.checkpoint.assemble import TorchModel

    return sum(parameter.nbytes for parameter in narrowed(model, TorchModel).module.parameters())
