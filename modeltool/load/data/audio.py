"""From sound files to a model's inputs: mono, at the model's sample rate, through its feature extractor."""

import io
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.spec import FREE, InputSpec
from modeltool.load.data.processors import feature_extractor
from modeltool.load.data.source import Source, is_sound_name

MOST_SECONDS = 600  # attention's memory grows with the square of a clip's length
_EXTRACTED_INPUTS = ("input_values", "input_features")


def takes_sound(spec: InputSpec) -> bool:
    return spec.sample_rate is not None or any(tensor.name in _EXTRACTED_INPUTS for tensor in spec.tensors)


def holds_sound(source: Source) -> bool:
    return source.has_sound or is_sound_name(source.name(0))


def decoded(source: Source, spec: InputSpec, has_function: bool) -> Source:
    """Turn a source of sound files into one of arrays. A --preprocess function gets the plain waveform."""
    extractor = feature_extractor(spec) if spec.has_processor and not has_function else None
    rate = spec.sample_rate if extractor is None else extractor.sampling_rate
    if rate is None:
        raise InputError(
            "The model does not record how it takes sound. Pass --sample-rate HZ for a plain waveform, or "
            "--tokenizer hf:owner/name for a feature extractor."
        )
    if spec.sample_rate not in (None, rate):
        raise InputError(f"The model's feature extractor takes {rate} Hz. Leave out --sample-rate.")

    def file(at: int) -> bytes:
        return next(iter(source.inputs(at).values()))

    def inputs(at: int) -> dict[str, np.ndarray]:
        samples = waveform(file(at), rate)
        return {"waveform": samples} if has_function else features(samples, spec, extractor)

    then = f", the feature extractor of {spec.tokenizer or spec.tokenizer_folder}" if extractor else ""
    return replace(source, inputs=inputs, raw=file, has_sound=True, preparation=f"mono, {rate} Hz{then}")


def waveform(file: bytes, rate: int) -> np.ndarray:
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(io.BytesIO(file)) as sound:
            if sound.frames > MOST_SECONDS * sound.samplerate:
                raise OSError(f"it is past the limit of {MOST_SECONDS} s; cut it into clips")
            own_rate, samples = sound.samplerate, sound.read(dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise OSError(error.error_string.rstrip(".")) from error
    if not len(samples):
        raise OSError("it holds no sound")
    mono = samples.mean(axis=1)
    return mono if own_rate == rate else soxr.resample(mono, own_rate, rate)


def features(samples: np.ndarray, spec: InputSpec, extractor: Any) -> dict[str, np.ndarray]:
    """The model's inputs for one waveform. It is cut, or padded with silence, only where its length is fixed."""
    shape = spec.tensors[0].shape[1:] if spec.tensors else (FREE,)
    is_waveform = sum(size != 1 for size in shape) == 1
    if is_waveform and FREE not in shape:
        samples = np.pad(samples[: prod(shape)], (0, max(0, prod(shape) - len(samples))))
    if extractor is None:
        if not is_waveform:
            raise InputError(f"The model takes {spec.tensors[0]}, not a waveform. Compute that with --preprocess.")
        return {"waveform": samples.reshape([1 if size == 1 else -1 for size in shape])}
    main, others = extractor.model_input_names[0], [tensor.name for tensor in spec.tensors[1:]]
    found = extractor(samples, sampling_rate=extractor.sampling_rate, return_attention_mask=True, return_tensors="np")
    if missing := [name for name in others if name not in found]:
        raise InputError(f"The model also takes {some(missing)}, which sound does not give. Save its inputs as arrays.")
    return {name: found[name][0] for name in (main, *others)}
