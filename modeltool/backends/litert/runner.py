"""Running a model in LiteRT, on the CPU with XNNPACK."""

import tempfile
from collections import Counter
from dataclasses import dataclass

import numpy as np

from modeltool.backends.base import Runtime
from modeltool.backends.costs import UP_TO_FLOAT, Costs
from modeltool.backends.graph_runner import GraphRunner
from modeltool.core.cpu import this_cpu
from modeltool.core.errors import InputError, brief, some
from modeltool.core.examples import Arrays
from modeltool.core.messages import stderr_into
from modeltool.core.spec import FREE
from modeltool.load.tflite import LAYERS, TO_CHANNELS_FIRST, LiteRtModel, Port, schema, to_codes, type_name


@dataclass(frozen=True)
class Delegation:
    """How much of a model XNNPACK takes. The other operators run on LiteRT's plain kernels."""

    partitions: int
    outside: dict[str, int]

    def __str__(self) -> str:
        others = some(f"{name} ×{count}" for name, count in self.outside.items())
        return f"{self.partitions} partition{'s' * (self.partitions != 1)}, with {others or 'nothing'} outside"


class FlatbufferRunner(GraphRunner):
    """Takes and gives the model's real numbers, with channels first, whatever the file has."""

    def __init__(self, model: LiteRtModel, backend: str) -> None:
        super().__init__(model, backend)
        self._model, (self._inputs, self._outputs) = model, model.ports

    def _compute(self, feeds: Arrays) -> Arrays:
        # Data that was prepared for another model may have its channels last already. Then so do the outputs.
        turns = not any(port.is_turned and _is_as_stored(feeds[port.stored.name], port) for port in self._inputs)
        stored = self._invoke([_for_file(feeds[port.stored.name], port, turns) for port in self._inputs])
        pairs = zip(self._outputs, stored, strict=True)
        return {port.stored.name: self._output(array, port, turns) for port, array in pairs}

    def _invoke(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """From the tensors of the input ports to those of the output ports, as the file has them."""
        raise NotImplementedError

    def _output(self, array: np.ndarray, port: Port, turns: bool) -> np.ndarray:
        if port.scale:
            array = port.in_model_units((array.astype(np.float32) - port.zero_point) * np.float32(port.scale))
        if (factors := self._model.factors.get(port.index)) is not None:
            array = array * factors
        return array.transpose(TO_CHANNELS_FIRST) if port.is_turned and turns else array


class LiteRtRunner(FlatbufferRunner):
    def __init__(self, model: LiteRtModel, threads: int | None = None, optimise: bool = True) -> None:
        super().__init__(model, "litert:cpu")
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.AUTO if optimise else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        settings = {"num_threads": threads or this_cpu().cores, "experimental_op_resolver_type": kernels}
        try:
            with tempfile.TemporaryFile() as log, stderr_into(log):  # it announces its delegate there
                self._interpreter = Interpreter(model_content=model.content, **settings)
                self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InputError(f"LiteRT cannot load '{model.label}': {brief(error)}") from error
        self._shapes = [tuple(port["shape"]) for port in self._interpreter.get_input_details()]

    def as_stored(self, inputs: Arrays) -> Arrays:
        """The inputs with their channels where the file has them, as an application would pass them."""
        arrays = zip(inputs.items(), self._inputs, strict=True)
        turns = {name: port.is_turned and not _is_as_stored(array, port) for (name, array), port in arrays}
        return {name: np.moveaxis(array, 1, -1).copy() if turns[name] else array for name, array in inputs.items()}

    def _invoke(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if (shapes := [array.shape for array in inputs]) != self._shapes:
            for port, shape in zip(self._inputs, shapes, strict=True):
                self._interpreter.resize_tensor_input(port.index, shape, strict=True)
            self._interpreter.allocate_tensors()
            self._shapes = shapes
        for port, array in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(port.index, array)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(port.index) for port in self._outputs]

    def kernels(self) -> dict[str, int]:
        """The operators, each with the type of its weights or else of its result, as in 'CONV_2D int8'."""
        tensors = self._model.root.subgraphs[0].tensors
        typed = ((name, op.inputs[1] if name in LAYERS else op.outputs[0]) for name, op in self._model.operators)
        names = (f"{name} {type_name(tensors[index])}" for name, index in typed)
        return dict(Counter(names).most_common())

    def delegation(self) -> Delegation:
        """Each partition is listed as a further operator, with the tensors that enter and leave it."""
        operators, listed = self._model.operators, self._interpreter._get_ops_details()
        makers = {tensor: at for at, (_, op) in enumerate(operators) for tensor in op.outputs}
        inside = set()
        for partition in listed[len(operators) :]:
            for tensor in (pending := list(partition["outputs"])):
                if tensor in makers and tensor not in partition["inputs"] and makers[tensor] not in inside:
                    inside.add(makers[tensor])
                    pending += list(operators[makers[tensor]][1].inputs)
        outside = Counter(name for at, (name, _) in enumerate(operators) if at not in inside)
        return Delegation(len(listed) - len(operators), dict(outside.most_common()))


def _is_as_stored(array: np.ndarray, port: Port) -> bool:
    def fits(shape: tuple[int, ...]) -> bool:
        return array.ndim == 4 and all(size in (FREE, own) for size, own in zip(shape, array.shape, strict=True))

    return fits(port.stored.shape) and not fits(port.spec.shape)


def _for_file(array: np.ndarray, port: Port, turns: bool) -> np.ndarray:
    if port.is_turned and turns:  # by planes, which is several times as fast as one copy in rows of three
        array = np.stack(list(array.swapaxes(0, 1)), -1)
    if port.scale:
        array = to_codes(port.in_file_units(array), port.scale, port.zero_point, port.stored.dtype)
    return np.asarray(array, port.stored.dtype)


# Fitted to 11 networks in XNNPACK on x86 with VNNI. The files are mostly for ARM, so the rates only rank the upgrades.
_COSTS = Costs(upgrades=UP_TO_FLOAT, float_mac=3.2, conversion=133)

LITERT = Runtime(
    devices=("cpu",),
    formats=("tflite",),
    start=lambda device: schema(),
    open=lambda model, device, tf32=False, threads=None: LiteRtRunner(model, threads),
    costs=lambda target: _COSTS,
)
