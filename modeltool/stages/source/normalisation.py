"""Testing a normalisation that is assumed or guessed against the BN statistics, the labels and the data's values.

Statistics and labels confirm it, weaken it or refuse it. They never pick another, since their samples may be scored.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.core.provenance import Source
from modeltool.core.spec import FREE, Preprocess
from modeltool.core.yolo import has_yolo_grid
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.data.dataset import Data
from modeltool.load.data.settings import image_shape, is_channels_last
from modeltool.load.onnxfile.graph import tensor_spec
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.processing.prepared_arrays import USUAL, Numbers, shown_by_arrays
from modeltool.stages.source.evidence import can_gain, clear_gain, divergences, predictions
from modeltool.stages.source.pixel_scale import doubt_about_scale, scales_pixels_down
from modeltool.verify.bn_fit import SAMPLES, spread_in_training

_UNSCALED = (((0.0,), (1 / 255,)), ((0.485, 0.458, 0.408), (1 / 255,)))  # 0..255, as it is and less Caffe's mean
_GREY = ((0.449,), (0.226,))  # ImageNet's, for any other number of channels than three
_PROBED = 8
# Photos from 0 to 1 have a standard deviation of 0.25. Read through ImageNet's normalisation, a model that was trained
# on 0..1 shows 0.06, one on -1..1 0.11, and one on 0..255 15.
_CONTRASTS = (0.135, 2.0)
# Divergences from the stored BN statistics. Photos give a ResNet 0.01 to 0.2 at its first layer, and a wrong
# normalisation 0.5 to 7. So does another domain, which is why a refusal needs a normalisation that does fit.
_SUSPICIOUS, _FITS, _FITS_THROUGHOUT = 0.25, 0.15, 0.04


def checked_normalisation(
    model: Model, runner: Callable[[], Runner], sets: Sequence[Data], recalibrates: bool
) -> Preprocess | None:
    """The model's preprocessing, with the source that its normalisation has in the light of the data `sets`."""
    recorded = _of_a_known_family(model) or model.inputs.preprocess
    settings = recorded or Preprocess()
    pictures = [data for data in sets if data.is_preprocessed()]
    has_fitted = False
    for data in sorted(sets, key=pictures.__contains__):  # what arrays show holds for the pictures too
        is_arrays = data not in pictures
        data = data if is_arrays else data.under(settings)
        own = divergences(model, data)
        if is_arrays:
            settings = shown_by_arrays(replace(data, spec=replace(data.spec, tensors=model.inputs.tensors)), settings)
        elif settings.assumed and not _takes_bytes(model):
            settings = _tested(model, runner, data, own, recalibrates)
        if not is_arrays and (recorded is None or recorded.assumed or data.options.mean is not None):
            _check_channel_order(runner, data)
        has_fitted = has_fitted or (bool(own) and own[0] <= _SUSPICIOUS)
        if own and own[0] > _SUSPICIOUS:
            warn(
                f"The inputs from '{data.label}' disagree with the first BN layer's stored statistics (divergence "
                f"{own[0]:.2f}; healthy is below {_SUSPICIOUS}). They come from another domain, or the normalisation "
                "is not that of training: check --mean, --std and --pixel-max."
            )
    if settings.source is Source.ASSUMED and not has_fitted and _was_trained_otherwise(model, settings):
        warn(
            f"The first BN layer has seen inputs that pictures do not give by {settings.origin}. See --mean and --std."
        )
        settings = replace(settings, source=Source.GUESSED)
    return recorded if settings == Preprocess() else settings


def _takes_bytes(model: Model) -> bool:
    return any(tensor.dtype == "uint8" for tensor in model.inputs.tensors[:1])


def _was_trained_otherwise(model: Model, settings: Preprocess) -> bool:
    """Whether the inputs of training, which the first BN layer recalls, are no pictures under these settings."""
    if not isinstance(model, TorchModel) or model.manifest.edits or (spread := spread_in_training(model)) is None:
        return False
    contrast = spread * float(np.mean(settings.std or 1)) / settings.pixel_max
    return not _CONTRASTS[0] < contrast < _CONTRASTS[1]


def _check_channel_order(runner: Callable[[], Runner], data: Data) -> None:
    """Code that reads pictures with OpenCV trains on BGR, and says so nowhere."""
    settings, shape = data.spec.preprocess or Preprocess(), image_shape(next(iter(data.spec.tensors), None))
    if settings.color or settings.function or settings.processor or shape is None or shape[0] != 3:
        return
    if can_gain(as_rgb := predictions(runner, data)):
        as_bgr = predictions(runner, data.under(replace(settings, color="bgr")))
        if evidence := clear_gain(as_rgb, as_bgr):
            raise InputError(
                f"The model does not record the order of its channels, and {evidence} speak against RGB and for BGR. "
                "Pass --color bgr, or --color rgb if that is right."
            )


def name_doubt(model: Model, sets: Sequence[Data]) -> None:
    """Say how the pictures are prepared, if nothing states or shows that."""
    settings = model.inputs.preprocess or Preprocess()
    if _takes_bytes(model) or not settings.assumed or not any(data.is_preprocessed() for data in sets):
        return
    if settings.source is Source.GUESSED and not settings.mean:
        warn("The model's normalisation is not known, so pixels are only scaled to 0..1. See --mean and --std.")
    else:
        warn(f"The file does not record its preprocessing, so this is {settings.source}: {settings}.")


def open_normalisations(model: Model, runner: Callable[[], Runner], sets: Sequence[Data]) -> tuple[Preprocess, ...]:
    """The guessed normalisation, and each other usual one that neither the BN statistics nor the labels rule out.

    A file that is fitted to the pictures of `sets` must be right under them all. None is right both for unit pixels
    and for 0..255, so this stops the command unless the model takes the former.
    """
    data, guess = sets[0], sets[0].spec.preprocess or Preprocess()
    channels = len(_own_statistics(data)[0])
    usual = USUAL if channels == 3 else (*USUAL[:2], _GREY)
    others = [pair for pair in usual if pair != (guess.mean or (0,), guess.std or (1,))]
    unscaled = [(mean if len(mean) in (1, channels) else _GREY[0], std) for mean, std in _UNSCALED]
    own = divergences(model, data)
    baselines = [(given, found) for given in sets if len((found := predictions(runner, given))[0])]

    def is_open(pair: tuple[Numbers, Numbers]) -> bool:
        if own and own[0] <= _SUSPICIOUS and divergences(model, _under(data, *pair))[0] > max(2 * own[0], _FITS):
            return False
        return not any(clear_gain(predictions(runner, _under(given, *pair)), found) for given, found in baselines)

    if any(map(is_open, unscaled)):
        unit, raw = ([_under(data, *pair).first(_PROBED).inputs for pair in pairs] for pairs in (usual, unscaled))
        if reason := doubt_about_scale(model, runner(), unit, raw):
            raise InputError(
                f"'{model.label}' does not record how its pictures were normalised, and may take values up to 255: "
                f"{reason}. Pass the --mean and --std of training, with --pixel-max 255 if it does. For pixels from "
                "0 to 1, pass --mean 0 --std 1."
            )
    return guess, *(replace(guess, pixel_max=1.0, mean=mean, std=std) for mean, std in filter(is_open, others))


def _of_a_known_family(model: Model) -> Preprocess | None:
    """An ONNX file whose output has YOLO's grids takes pixels from 0 to 1, unless it takes 0..255 as YOLOX does."""
    settings = model.inputs.preprocess
    if not (isinstance(model, OnnxModel) and settings and settings.size and settings.source is Source.GUESSED):
        return None
    shape, (height, width) = tensor_spec(model.graph.outputs[0]).shape, settings.size
    if settings.mean or FREE in shape[1:] or not has_yolo_grid(shape, (height, width)) or scales_pixels_down(model):
        return None
    return replace(settings, origin="YOLO's defaults", source=Source.ASSUMED)


def _tested(model: Model, runner: Callable[[], Runner], data: Data, own: list[float], recalibrates: bool) -> Preprocess:
    """Hold the data's normalisation against each usual one. `own` is its divergence at the first BN layer."""
    guess = data.spec.preprocess or Preprocess()
    is_guessed = guess.source is Source.GUESSED
    if own and own[0] <= _SUSPICIOUS:
        return _shown(guess, "the BN statistics") if is_guessed and _fits_alone(model, data, own[0]) else guess
    baseline = functools.cache(lambda: predictions(runner, data))
    is_doubted, is_best = False, is_guessed and not own
    for flags, other, is_weak in _alternatives(data):
        found = divergences(model, other, first_only=not is_weak) if own else []
        fits = bool(found) and own[0] > 4 * found[0] and np.mean(found) < (_FITS_THROUGHOUT if is_weak else _FITS)
        if is_weak and (recalibrates or not fits):
            continue
        if fits and not (is_weak and len(baseline()[0])):
            raise _contradicted(guess, f"the BN statistics (divergence {own[0]:.2f}, and {found[0]:.2f})", flags)
        if found and not is_weak and not recalibrates and found[0] < min(own[0] / 2, _SUSPICIOUS):
            is_doubted = True
        if is_best or can_gain(baseline()):
            under_other = predictions(runner, other) if len(baseline()[0]) else baseline()
            if evidence := clear_gain(baseline(), under_other):
                raise _contradicted(guess, evidence, flags)
            is_best = is_best and clear_gain(under_other, baseline()) is not None
    if is_doubted:
        return replace(guess, source=Source.GUESSED)
    return _shown(guess, "the labels") if is_best else guess


def _fits_alone(model: Model, data: Data, own: float) -> bool:
    """Whether the BN statistics fit the data's normalisation well, and each other usual one clearly worse."""
    if own > _FITS or np.mean(divergences(model, data, first_only=False)) > _FITS:
        return False
    return all(divergences(model, other)[0] > max(2 * own, _FITS) for _, other, _ in _alternatives(data))


def _shown(guess: Preprocess, evidence: str) -> Preprocess:
    return replace(guess, origin=evidence, source=Source.SHOWN)


def _alternatives(data: Data) -> Iterator[tuple[str, Data, bool]]:
    """Each other usual normalisation as flags, the data under it, and whether a good fit under it proves little.

    Standardised by its own statistics, any domain fits the first layer of a model that was trained on such inputs.
    """
    guess = data.spec.preprocess or Preprocess()
    standard = _own_statistics(data)
    for mean, std in (*USUAL, *_UNSCALED, standard):
        is_own = (mean, std, 1) == (guess.mean or (0,), guess.std or (1,), guess.pixel_max)
        if len(mean) in (1, len(standard[0])) and not is_own:
            yield _flags(mean, std), _under(data, mean, std), (mean, std) == standard and guess.mean is not None


def _under(data: Data, mean: Numbers | None, std: Numbers | None) -> Data:
    return data.under(replace(data.spec.preprocess or Preprocess(), pixel_max=1.0, mean=mean, std=std))


def _own_statistics(data: Data) -> tuple[Numbers, Numbers]:
    """The mean and the standard deviation of each channel of the pictures, from 0 to 1."""
    pixels = next(iter(_under(data, None, None).first(SAMPLES).inputs.values()))
    axis = -1 if data.spec.tensors and is_channels_last(data.spec.tensors[0]) else 1
    channels = np.moveaxis(pixels, axis, 0).reshape(pixels.shape[axis] if pixels.ndim == 4 else 1, -1)
    return tuple(channels.mean(1).tolist()), tuple(channels.std(1).clip(1e-3).tolist())


def _flags(mean: Sequence[float], std: Sequence[float]) -> str:
    return f"--mean {','.join(f'{value:.4g}' for value in mean)} --std {','.join(f'{value:.4g}' for value in std)}"


def _contradicted(guess: Preprocess, evidence: str, flags: str) -> InputError:
    return InputError(
        f"The model does not record its normalisation, and {evidence} speak against the assumed one and for {flags}. "
        "Pass the --mean and --std of training. If the assumed one is right, and these pictures just differ from "
        f"those of training, pass {_flags(guess.mean or [0], guess.std or [1])}"
    )
