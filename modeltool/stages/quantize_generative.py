"""The stages that turn a generative transformers model into a folder of integers for onnxruntime-genai."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from modeltool.backends.genai.builder import build
from modeltool.backends.genai.repair import repaired
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.core.messages import logger, progress
from modeltool.core.model import narrowed
from modeltool.load.data.passages import passages_of
from modeltool.load.data.roles import SHARE_FOR_A_SEARCH
from modeltool.load.generative import GenaiModel, PretrainedModel
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.generative.candidates import round_model
from modeltool.quantization.generative.folder import write_folder
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.verify.generation.compare import Generation, divergence, heard_by
from modeltool.verify.generation.conversion import prove_conversion
from modeltool.verify.timing import SpeedUp

_HALVINGS = 6
_LISTING_BYTES = 1000  # the publisher adds a list of the files
_STANDARD_ERRORS = 3  # of margin under --max-kl: two, for the difference between this text and the verdict's


@dataclass(frozen=True, kw_only=True)
class FolderReport(Generation, Judged):
    """A folder for onnxruntime-genai, against the transformers model."""

    source: str = ""
    source_bytes: int = 0  # of the builder's float32 folder
    size_bytes: int = 0
    calibration_samples: int = 0
    precisions: dict[str, int] | None = None  # how many layers have each
    layers_in_8_bits: tuple[str, ...] = ()  # of a model that also has 4
    speed: SpeedUp | None = None  # of a new token, over the float32 folder


def build_folder(scratch: Path) -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, None]:
        logger.info("Building the graph")
        return replace(artifact, model=build(narrowed(artifact.model, PretrainedModel), scratch / "float")), None

    return Stage("export", run)


def round_folder(options: QuantizeOptions, device: str, scratch: Path) -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, FolderReport]:
        assert artifact.samples
        built, samples = narrowed(artifact.model, GenaiModel), artifact.samples
        original = TorchGenerator(narrowed(artifact.original, PretrainedModel), device)
        passages = heard_by(original, passages_of(samples.calibrate))
        logger.info("Checking the float graph")
        built = repaired(built, original)
        prove_conversion(built, original, passages[0])
        is_mixed = options.bits == 4 or (options.bits is None and options.has_budget)
        (rounded := scratch / "rounded").mkdir()
        candidates = round_model(original, passages, (4, 8) if is_mixed else (8,), rounded)

        def written(share: float) -> GenaiModel:
            shutil.rmtree(scratch / "result", ignore_errors=True)
            return write_folder(built, original, candidates, candidates.best(share), scratch / "result")

        share = candidates.usual_share if is_mixed else 1.0
        if is_mixed and (max_kl := options.max_kl):
            chosen_on = heard_by(original, passages_of(samples.choose))

            def is_close(share: float) -> bool:
                found = divergence(original, GenaiGenerator(written(share)), chosen_on)
                return (found.kl_divergence or 0) + _STANDARD_ERRORS * (found.kl_standard_error or 0) <= max_kl

            share = _nearest(0, 1, is_close)
        elif is_mixed and (max_size := options.max_size):
            share = _nearest(1, 0, lambda share: written(share).size_bytes <= max_size * 1e6 - _LISTING_BYTES)
        wide = candidates.best(share)
        counts = {"int4": len(candidates.ranking) - len(wide), "int8": len(wide)}
        return replace(artifact, model=written(share)), FolderReport(
            source_bytes=built.size_bytes,
            calibration_samples=len(passages),
            precisions={name: count for name, count in counts.items() if count},
            layers_in_8_bits=tuple(wide) if counts["int4"] else (),
        )

    share = SHARE_FOR_A_SEARCH if options.max_kl and options.bits != 8 else None
    return Stage(
        "quantize", run, FolderReport, reads_samples=True, holds_back=True, chooses_on=share, approximates=True
    )


def _nearest(wished: float, fallback: float, passes: Callable[[float], bool]) -> float:
    """The value nearest to `wished` that passes, by bisection."""
    if passes(wished):
        return wished
    for _ in progress(range(_HALVINGS), "Searching"):
        middle = (wished + fallback) / 2
        wished, fallback = (wished, middle) if passes(middle) else (middle, fallback)
    return fallback
