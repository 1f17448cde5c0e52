"""The base of every command's result."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, ParamSpec, TypeVar

from modeltool.core.errors import ModeltoolError, out_of_memory
from modeltool.core.files import keeping_inputs
from modeltool.core.messages import collect_warnings

REPORT_VERSION = 1
NOT_IN_JSON = {"json": False}


@dataclass(frozen=True, kw_only=True)
class Report:
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        return {"report_version": REPORT_VERSION, **plain(self)}


def plain(value: Any, keep_nan: bool = False) -> Any:
    """Strict JSON data. JSON has no NaN or infinity, so those become null, unless they are to be kept."""
    if dataclasses.is_dataclass(value):
        shown = [field.name for field in dataclasses.fields(value) if field.metadata.get("json", True)]
        shown += getattr(value, "PROPERTIES_IN_JSON", ())
        return {name: plain(getattr(value, name), keep_nan) for name in shown}
    if isinstance(value, enum.StrEnum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): plain(item, keep_nan) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, keep_nan) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, float):
        return float(value) if keep_nan or math.isfinite(value) else None
    return plain(value.tolist(), keep_nan) if hasattr(value, "tolist") else value


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", bound=Report)


@contextmanager
def as_command() -> Iterator[list[str]]:
    """Surround one command: collect its warnings, guard its inputs, and report a lack of memory as just that."""
    try:
        with keeping_inputs(), collect_warnings() as warnings:
            yield warnings
    except ModeltoolError as error:
        if truer := out_of_memory(error):
            raise truer from error
        raise


def with_warnings(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function as a command, and put its warnings into the report that it returns."""

    @functools.wraps(command)
    def collecting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with as_command() as warnings:
            report = command(*args, **kwargs)
        return dataclasses.replace(report, warnings=tuple(warnings))

    return collecting
