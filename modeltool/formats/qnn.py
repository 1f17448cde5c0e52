"""An ONNX file of fixed shapes, which runs whole on an NPU."""

from dataclasses import replace

from modeltool.core.errors import InputError
from modeltool.formats.base import Request
from modeltool.formats.fixed_shapes import with_fixed_shapes
from modeltool.formats.onnx import ONNX


def _check(request: Request) -> None:
    if request.named not in (None, ONNX.name):
        target = request.settings.quantize.target
        raise InputError(f"--target {target} writes one ONNX file. Leave out --format, and end -o in .onnx.")


QNN = replace(
    ONNX,
    has_free_batch=False,
    is_wanted=lambda request: request.settings.quantize.deployment.has_only_integers,
    check=_check,
    settle=with_fixed_shapes,
    holds=lambda path: False,
)
