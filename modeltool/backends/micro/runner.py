"""Running a model in TensorFlow Lite Micro, whose reference kernels give the integers that a microcontroller gives."""

import math
import re
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from modeltool.backends.base import Emulator, Footprint, Runtime
from modeltool.backends.costs import NPU_COSTS
from modeltool.backends.litert.integers import OPERATORS
from modeltool.backends.litert.runner import FlatbufferRunner
from modeltool.backends.micro.vela import compiled_by_vela
from modeltool.core.errors import InputError, brief, missing_extra
from modeltool.core.messages import stderr_into
from modeltool.core.targets import NO_NPU
from modeltool.load.tflite import LiteRtModel, type_name

Result = TypeVar("Result")
_BYTES_AN_ELEMENT, _SPARE_BYTES, _MOST_BYTES = 4, 2**22, 2**31 - 1


def _library() -> Any:
    try:
        from tflite_micro.python.tflite_micro import runtime
    except ImportError as error:
        raise missing_extra("TensorFlow Lite Micro", "micro") from error
    return runtime


def _with_log(call: Callable[[], Result]) -> tuple[Result, str]:
    """The result, and what the library printed. Only there does it say why it fails."""
    with tempfile.TemporaryFile() as log:
        try:
            with stderr_into(log):
                result = call()
        except RuntimeError as error:
            log.seek(0)
            raise RuntimeError(" ".join(log.read().decode(errors="replace").split()) or str(error)) from error
        log.seek(0)
        return result, log.read().decode(errors="replace")


class MicroRunner(FlatbufferRunner):
    def __init__(self, model: LiteRtModel) -> None:
        super().__init__(model, "micro:cpu")
        graph, library = model.root.subgraphs[0], _library()
        self._positions = [list(graph.inputs), list(graph.outputs)]
        # Room for every tensor at once. The planner needs far less, and untouched pages cost nothing.
        elements = sum(math.prod(map(int, tensor.shape)) for tensor in graph.tensors if tensor.shape is not None)
        arena = min(_MOST_BYTES, _BYTES_AN_ELEMENT * elements + _SPARE_BYTES)
        try:
            self._interpreter, _ = _with_log(lambda: library.Interpreter.from_bytes(model.content, arena_size=arena))
        except RuntimeError as error:
            raise InputError(
                f"TensorFlow Lite Micro cannot load '{model.label}': {brief(error, 300)}. "
                "Files of --target litert-int8 are made for it."
            ) from error

    def _invoke(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        for port, array in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_input(np.ascontiguousarray(array), self._positions[0].index(port.index))
        _with_log(self._interpreter.invoke)
        return [self._interpreter.get_output(self._positions[1].index(port.index)).copy() for port in self._outputs]

    def arena_bytes(self) -> int | None:
        """The working memory that the interpreter took, with this machine's 64-bit pointers."""
        _, log = _with_log(self._interpreter.print_allocations)
        found = re.search(r"Arena allocation total (\d+) bytes", log)
        return int(found[1]) if found else None


def _footprint(model: LiteRtModel, npu: str) -> Footprint:
    if npu != NO_NPU:
        return compiled_by_vela(model, npu)
    arena = MicroRunner(model).arena_bytes()
    return Footprint(arena_kb=None if arena is None else arena / 1e3, flash_kb=model.size_bytes / 1e3)


def _activations(model: LiteRtModel) -> str:
    tensors = model.root.subgraphs[0].tensors
    if wide := sum(type_name(tensors[op.outputs[0]]) == "int16" for _, op in model.operators):
        return (
            f"16 bits in {wide} of {len(model.operators)} operators. An Ethos-U and TensorFlow Lite Micro take those, "
            "and Coral's Edge TPU does not"
        )
    return "8 bits, as Coral's Edge TPU needs. Its compiler has not run on this file"


MICRO = Runtime(
    devices=("cpu",),
    formats=("tflite",),
    start=lambda device: _library(),
    open=lambda model, device, tf32=False, threads=None: MicroRunner(model),
    costs=lambda target: NPU_COSTS,
    emulator=Emulator(operators=OPERATORS, seconds=20, footprint=_footprint, activations=_activations),
)
