"""The stages that turn a generative transformers model into a folder of integers for onnxruntime-genai."""

import gc
import shutil
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.genai.builder import build
from modeltool.backends.genai.repair import repaired
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.core.errors import InputError
from modeltool.core.messages import logger
from modeltool.core.model import Model, narrowed
from modeltool.load.data.passages import passages_of
from modeltool.load.data.roles import SHARE_FOR_A_SEARCH
from modeltool.load.generative import GenaiModel, PretrainedModel
from modeltool.options.groups import QuantizeOptions
from modeltool.options.settings import Settings
from modeltool.quantization.generative.candidates import Candidates, round_model
from modeltool.quantization.generative.folder import write_folder
from modeltool.quantization.generative.refit import refitted
from modeltool.quantization.generative.widths import Wide, Widths
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.source.job import Job
from modeltool.verify.generation.compare import Generation, divergence, heard_by
from modeltool.verify.generation.conversion import prove_conversion
from modeltool.verify.generation.speed import token_times
from modeltool.verify.judging.limits import limits_of
from modeltool.verify.timing import SpeedUp, speed_up

_NOTHING_TO_JUDGE_ON = "Nothing is left to judge on. Give --calib a few pages of text or 4 clips, or pass --data."
_MOST_BYTES_TO_TIME = 2**30  # a larger float32 model would be the peak of memory, only for a ratio
_LISTING_BYTES = 1000  # the publisher adds a list of the files
# Neither side is fitted on them: on its own passages, plain rounding has a quarter less KL than on others.
_PASSAGES_TO_TRY_A_REFIT = 4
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


def decoder_stages(job: Job, settings: Settings, device: str) -> list[Stage]:
    """Build a transformers model's graph and round it. A folder that is made already is only judged."""
    if job.data is None and job.calib is None:
        raise InputError(_NOTHING_TO_JUDGE_ON)
    if job.model.is_exported:
        return []
    options = replace(settings.quantize, max_kl=limits_of(settings).max_kl)  # as a gate, it is a budget too
    return [Stage("export", _build, gives_floating=True, is_cached=False), _round_folder(options, device)]


def _build(artifact: Artifact) -> tuple[Artifact, None]:
    assert artifact.scratch and artifact.samples
    if artifact.data is None and not artifact.samples.held_back:
        raise InputError(_NOTHING_TO_JUDGE_ON)
    logger.info("Building the graph")
    return replace(artifact, model=build(narrowed(artifact.model, PretrainedModel), artifact.scratch / "float")), None


def _round_folder(options: QuantizeOptions, device: str) -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, FolderReport]:
        scratch = artifact.scratch
        assert artifact.samples and scratch
        built, samples = narrowed(artifact.model, GenaiModel), artifact.samples
        original = TorchGenerator(narrowed(artifact.original, PretrainedModel), device)
        passages = heard_by(original, passages_of(samples.calibrate))
        logger.info("Checking the float graph")
        built = repaired(built, original)
        prove_conversion(built, original, passages[0])
        is_mixed = options.bits == 4 or (options.bits is None and options.has_budget)
        (rounded := scratch / "rounded").mkdir()
        held = min(_PASSAGES_TO_TRY_A_REFIT, len(passages) // 8) if is_mixed else 0
        candidates = round_model(original, passages[held:], (4, 8) if is_mixed else (8,), rounded)

        def written(wide: Wide, matrices: Candidates = candidates) -> GenaiModel:
            shutil.rmtree(scratch / "result", ignore_errors=True)
            return write_folder(built, original, matrices, wide, scratch / "result")

        def refitted_if_better(wide: Wide) -> GenaiModel:
            (folder := scratch / "refitted").mkdir()
            if not held or not (matrices := refitted(original, passages[held:], candidates, wide, folder)):
                return written(wide)
            before = divergence(original, GenaiGenerator(written(wide)), passages[:held]).kl_divergence or 0
            result = written(wide, matrices)
            after = divergence(original, GenaiGenerator(result), passages[:held]).kl_divergence or 0
            logger.info("Rounded as it is: KL %.4f. Refitted: %.4f", before, after)
            return result if after < before else written(wide)

        if not is_mixed:
            wide = tuple(candidates.sizes)
        elif max_kl := options.max_kl:
            chosen_on = heard_by(original, passages_of(samples.choose))

            def is_close(wide: Wide) -> bool:
                found = divergence(original, GenaiGenerator(written(wide)), chosen_on)
                return (found.kl_divergence or 0) + _STANDARD_ERRORS * (found.kl_standard_error or 0) <= max_kl

            wide = Widths(candidates).smallest(is_close)
        elif options.max_size:
            most_bytes = options.max_size * 1e6 - _LISTING_BYTES
            wide = Widths(candidates).within(most_bytes, lambda wide: written(wide).size_bytes)
        else:
            wide = Widths(candidates).usual()
        counts = {"int4": len(candidates.sizes) - len(wide), "int8": len(wide)}
        result = refitted_if_better(wide) if counts["int4"] else written(wide)
        return replace(artifact, model=result), FolderReport(
            source_bytes=built.size_bytes,
            calibration_samples=len(passages),
            precisions={name: count for name, count in counts.items() if count},
            layers_in_8_bits=wide if counts["int4"] else (),
        )

    share = SHARE_FOR_A_SEARCH if options.max_kl and options.bits != 8 else None
    return Stage(
        "quantize",
        run,
        FolderReport,
        reads_samples=True,
        holds_back=True,
        chooses_on=share,
        approximates=True,
        is_cached=False,
    )


def token_speed(floating: Model, model: Model) -> SpeedUp | None:
    """How much faster a new token comes than from the float32 folder."""
    if floating.size_bytes >= _MOST_BYTES_TO_TIME:
        return None
    gc.collect()  # the transformers model
    times = token_times([GenaiGenerator(narrowed(folder, GenaiModel)) for folder in (floating, model)], 0)
    return speed_up(*np.median(times[..., 1:], axis=2).T)
