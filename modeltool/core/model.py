"""What a torch model and an ONNX model have in common."""

from pathlib import Path
from typing import Protocol, Self

from modeltool.core.filters import TensorInfo
from modeltool.core.manifest import Manifest
from modeltool.core.spec import InputSpec


class Model(Protocol):
    @property
    def label(self) -> str: ...  # its name in messages and reports
    @property
    def runtime(self) -> str: ...  # what runs it unless another is asked for: torch or onnxruntime
    @property
    def path(self) -> Path | None: ...  # the file that holds exactly this model, if one does
    @property
    def manifest(self) -> Manifest: ...
    @property
    def inputs(self) -> InputSpec: ...
    @property
    def weight_bytes(self) -> int: ...
    def with_inputs(self, inputs: InputSpec) -> Self: ...
    def tensor_infos(self) -> list[TensorInfo]: ...
    def save(self, output: Path) -> None: ...
