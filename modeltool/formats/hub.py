"""A folder in the Hugging Face Hub's layout, which Transformers.js and sentence-transformers' ONNX backend open."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError
from modeltool.core.model import Model, narrowed
from modeltool.formats.base import Basis, Format, Made, Request
from modeltool.formats.hub_settings import CONFIG, require_readable_tokenizer, write_settings
from modeltool.formats.onnx import ONNX
from modeltool.load.generative import generates, is_pipeline, transformers_config
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.read import read_onnx
from modeltool.load.onnxfile.write import write_onnx
from modeltool.options.declare import flag_of
from modeltool.options.settings import Settings

_NAME = "hub"
_FLOAT_FILE, _QUANTIZED_FILE = "onnx/model.onnx", "onnx/model_quantized.onnx"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_NO_TRANSFORMERS_MODEL = "--format hub needs a transformers or sentence-transformers model: hf:NAME, or its folder."


@dataclass(frozen=True, eq=False, kw_only=True)
class HubFolder(OnnxModel):
    """A quantized graph that is saved together with its float graph and the original's settings."""

    floating: OnnxModel
    original: Model

    def save(self, output: Path) -> None:
        (output / "onnx").mkdir(parents=True)
        with_data = []
        for name, model in ((_FLOAT_FILE, self.floating), (_QUANTIZED_FILE, self)):
            # Transformers.js asks for this name, and does not read the one that the graph records.
            if write_onnx(model.ir_model, model.manifest, output / name, data_suffix="_data"):
                with_data.append(Path(name).name)
        write_settings(self.original, output, with_data)


def _check(request: Request) -> None:
    """Refuse, by the config alone, a model that the readers would call otherwise than its graph can be."""
    config = transformers_config(request.source)
    if not config:
        raise InputError(_NO_TRANSFORMERS_MODEL)
    if _has_decoder(config) and not is_pipeline(request.source):
        raise InputError(
            f"'{request.source}' has a decoder, which Transformers.js runs with a cache of keys and values, and the "
            "graph of a Hub folder has none. Leave out --format hub for a folder that onnxruntime-genai generates "
            "with, or write one ONNX file with -o NAME.onnx."
        )
    settings = request.settings
    changes = (
        (settings.quantize, ("uint8_input",)),
        (settings.model, ("outputs", "arch")),
        (settings.export, ("output_name", "static_batch")),
        (settings.data, ("tokenizer", "preprocess", "sample_rate")),
    )
    for group, names in changes:
        for name in names:
            if getattr(group, name):
                raise _unknown_to_readers(flag_of(name))


def _has_decoder(config: dict[str, Any]) -> bool:
    """Whether the readers would decode token by token. DETR's decoder runs once, and some classes leave theirs out."""
    one_pass = ("EncoderModel", "ForObjectDetection", "ForSegmentation", "ForAudioClassification")
    if any(str(name).endswith(one_pass) for name in config.get("architectures") or ()):
        return False
    return generates(config) or bool(config.get("is_encoder_decoder"))


def _unknown_to_readers(what: str) -> InputError:
    return InputError(f"The readers of a Hub folder use the model's own inputs and outputs. Leave out {what}.")


def _prepare(model: Model, settings: Settings) -> Model:
    """Whatever would make the graph's inputs differ from those that the model's own processor gives is refused."""
    from modeltool.load.checkpoint.assemble import TorchModel

    if not isinstance(model, TorchModel) or "transformers" not in model.checkpoint.format:
        raise InputError(_NO_TRANSFORMERS_MODEL)
    inputs = model.inputs
    if inputs.preprocess and not inputs.preprocess.processor:
        raise _unknown_to_readers("the flags that change the image processor")
    if not inputs.preprocess and (settings.model.input_shape or settings.model.example_inputs is not None):
        raise _unknown_to_readers("--input-shape, since they pass inputs of any length")
    if inputs.takes_tokens:
        require_readable_tokenizer(inputs)
    return model


def _settle(model: Model) -> Model:
    """Arrays of tokens can leave the mask out, where texts cannot."""
    from modeltool.load.checkpoint.assemble import TorchModel

    takes = inspect.signature(narrowed(model, TorchModel).module.forward).parameters
    names = [spec.name for spec in model.inputs.tensors]
    if model.inputs.takes_tokens and "attention_mask" in takes and "attention_mask" not in names:
        raise InputError(
            "The readers of a Hub folder pad their texts, and the data has no attention_mask. Pass texts as --calib."
        )
    return model


def _finish(made: Made) -> HubFolder:
    model = narrowed(made.model, OnnxModel)
    floating = narrowed(made.floating, OnnxModel)
    return HubFolder(model.ir_model, model.manifest, model.label, floating=floating, original=made.original)


def _holds(path: Path) -> bool:
    """A folder that also has the torch weights is opened as the checkpoint that it is."""
    has_weights = any(any(path.glob(pattern)) for pattern in _WEIGHTS)
    return (path / _QUANTIZED_FILE).is_file() and (path / CONFIG).is_file() and not has_weights


def _read(path: Path, label: str) -> OnnxModel:
    """The quantized graph, which reads texts and sounds with the folder's own processor."""
    model = replace(read_onnx(path / _QUANTIZED_FILE), label=label)
    if model.inputs.preprocess:  # its image processor is in the manifest
        return model
    return model.with_inputs(replace(model.inputs, tokenizer_folder=str(path)))


HUB = Format(
    name=_NAME,
    title="a Hub folder",
    short_title=ONNX.short_title,
    basis=Basis.GRAPH,
    files=(CONFIG, _FLOAT_FILE, _QUANTIZED_FILE),
    is_wanted=lambda request: request.named == _NAME,
    check=_check,
    prepare=_prepare,
    settle=_settle,
    finish=_finish,
    holds=_holds,
    read=_read,
    with_options=ONNX.with_options,
    size=lambda path: ONNX.size(path / _QUANTIZED_FILE),  # a reader loads one of the two graphs
)
