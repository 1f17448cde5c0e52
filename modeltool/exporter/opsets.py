"""What each release of ONNX Runtime loads: the opset, the IR version, and packed weights."""

import re

import onnx
import onnx_ir as ir

from modeltool.backends.onnxruntime.session import runtime
from modeltool.core.errors import InputError
from modeltool.options.groups import ExportOptions

USUAL_OPSET = 18
# The first minor release of 1.x that loads each opset and IR version.
_RELEASES = {6: (13, 7), 8: (14, 7), 9: (15, 8), 11: (16, 8), 12: (17, 8), 14: (18, 8), 15: (19, 9), 17: (20, 9),
             18: (21, 10), 21: (22, 10), 23: (23, 10), 24: (25, 13)}  # fmt: skip
_CASTS_FROM_INT4, _CASTS_FROM_INT2 = 23, 24


def _minor(release: str) -> int:
    match = re.fullmatch(r"1\.(\d+)(\.\d+)?", release)
    if not match or int(match[1]) < min(_RELEASES):
        raise InputError(f"Cannot export for ONNX Runtime '{release}'. Give --min-runtime 1.6 or later, as 1.16.")
    return int(match[1])


def newest_for(release: str) -> tuple[int, int]:
    return _RELEASES[max(minor for minor in _RELEASES if minor <= _minor(release))]


def newest_allowed(options: ExportOptions) -> int:
    """The opset that a graph may be raised to for the sake of speed."""
    return options.opset or newest_for(options.min_runtime or ".".join(runtime().__version__.split(".")[:2]))[0]


def loads_int4(options: ExportOptions) -> bool:
    return not options.min_runtime or _minor(options.min_runtime) >= _CASTS_FROM_INT4


def loads_int2(options: ExportOptions) -> bool:
    """Whether --min-runtime, and the libraries here that must write and check the file, know 2-bit integers."""
    releases = [release for release in (options.min_runtime, ".".join(runtime().__version__.split(".")[:2])) if release]
    is_known = hasattr(onnx.TensorProto, "INT2") and hasattr(ir.DataType, "INT2")
    return is_known and min(map(_minor, releases)) >= _CASTS_FROM_INT2


def require_int4(options: ExportOptions) -> None:
    if not loads_int4(options):
        raise InputError(
            f"Weights of 4 bits or fewer first load in ONNX Runtime 1.{_CASTS_FROM_INT4}, not in "
            f"{options.min_runtime}. Raise --min-runtime, or use 5 bits or more."
        )


def fit_to_runtime(ir_model: ir.Model, options: ExportOptions) -> None:
    """Refuse a graph that --min-runtime cannot load, and lower its IR version, in place, to one that it can."""
    if not options.min_runtime:
        return
    if any(value.dtype == ir.DataType.INT4 for value in ir_model.graph.initializers.values()):
        require_int4(options)
    require_loadable(ir_model.opset_imports.get("", 0), options)
    ir_model.ir_version = min(ir_model.ir_version, newest_for(options.min_runtime)[1])


def require_loadable(opset: int, options: ExportOptions) -> None:
    if options.min_runtime and opset > (newest := newest_for(options.min_runtime)[0]):
        raise InputError(
            f"This needs opset {opset}; ONNX Runtime {options.min_runtime} loads up to {newest}. Raise --min-runtime."
        )


def chosen_opset(options: ExportOptions) -> int:
    newest = newest_for(options.min_runtime)[0] if options.min_runtime else USUAL_OPSET
    opset = options.opset or min(USUAL_OPSET, newest)
    require_loadable(opset, options)
    return opset
