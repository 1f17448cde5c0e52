"""Which opset and IR version each release of ONNX Runtime loads."""

import re

from modeltool.core.errors import InputError
from modeltool.core.options import ExportOptions

USUAL_OPSET = 18
# The first minor release of 1.x that loads each opset and IR version.
_RELEASES = {6: (13, 7), 8: (14, 7), 9: (15, 8), 11: (16, 8), 12: (17, 8), 14: (18, 8), 15: (19, 9), 17: (20, 9),
             18: (21, 10), 21: (22, 10), 23: (23, 10)}  # fmt: skip


def newest_for(release: str) -> tuple[int, int]:
    match = re.fullmatch(r"1\.(\d+)(\.\d+)?", release)
    if not match or int(match[1]) < min(_RELEASES):
        raise InputError(f"Cannot export for ONNX Runtime '{release}'. Give --min-runtime 1.6 or later, as 1.16.")
    return _RELEASES[max(minor for minor in _RELEASES if minor <= int(match[1]))]


def require_loadable(opset: int, options: ExportOptions) -> None:
    if options.min_runtime and opset > (newest := newest_for(options.min_runtime)[0]):
        raise InputError(
            f"This needs opset {opset}; ONNX Runtime {options.min_runtime} loads up to {newest}. Raise --min-runtime."
        )


def chosen_opset(options: ExportOptions) -> int:
    opset = options.opset or min(
        USUAL_OPSET, newest_for(options.min_runtime)[0] if options.min_runtime else USUAL_OPSET
    )
    require_loadable(opset, options)
    return opset
