"""Importing a function that the user named on the command line, in the config or in a call."""

import ast
import atexit
import functools
import hashlib
import importlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from modeltool.core.errors import InputError, ModeltoolError, brief, nearest
from modeltool.core.files import existing

# Where processes are spawned, as on macOS and Windows, a DataLoader's worker imports the user's classes by the name
# of their module. It inherits the path, and finds this file under that name.
_STUB = """import pathlib, sys
from modeltool.core.usercode import import_as
del sys.modules[__name__]
import_as(pathlib.Path({path!r}), __name__, {has_relative_imports})
"""


def names_python_file(reference: object) -> bool:
    return isinstance(reference, str) and reference.rpartition(":")[0].endswith(".py")


def names_module(reference: str) -> bool:
    return not names_python_file(reference) and re.fullmatch(r"[\w.]{2,}:[\w.]+", reference) is not None


def label(reference: Any) -> str:
    """A name for user code that holds no local path."""
    if callable(reference):
        return f"{reference.__module__}:{getattr(reference, '__name__', type(reference).__name__)}"
    source, _, name = str(reference).rpartition(":")
    return f"{Path(source).name}:{name}"


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Report an exception in the user's own code as bad input, not as a fault of ours."""
    try:
        yield
    except ModeltoolError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} failed with {brief(error)}") from error


def import_callable(reference: Any, flag: str) -> Callable[..., Any]:
    if callable(reference):
        return reference
    source, _, name = str(reference).rpartition(":")
    if not source or not name:
        raise InputError(f"Cannot read {flag} '{reference}'. Write path/file.py:name or package.module:name.")
    with user_code(f"Importing '{source}'"):
        module = _import_file(existing(source, "The file")) if source.endswith(".py") else _import(source)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"'{source}' defines no '{name}'.{nearest(name, dir(module))}") from None
    if not callable(found):
        raise InputError(f"'{name}' in '{source}' cannot be called. Name a class or a function.")
    return found


def _import(name: str) -> ModuleType:
    _search_also(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    package = [path.stem]
    root = path.parent
    while (root / "__init__.py").is_file():
        package.insert(0, root.name)
        root = root.parent
    # Scripts import their siblings and their project's packages, also lazily, so these stay on the path.
    for folder in (path.parent, root, Path.cwd()):
        _search_also(folder)
    source = path.read_bytes()
    name = "modeltool_user_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    dots = re.findall(rb"^\s*from (\.+)", source, re.MULTILINE)
    if dots and len(package) > max(map(len, dots)):
        return importlib.import_module(".".join(package))
    module = import_as(path, name, has_relative_imports=bool(dots))
    stub = _STUB.format(path=str(path), has_relative_imports=bool(dots))
    stubs = Path(_stub_folder().name)
    (stubs / f"{name}.py").write_text(stub, encoding="utf-8")
    _search_also(stubs)
    return module


@functools.cache
def _stub_folder() -> tempfile.TemporaryDirectory[str]:
    """It stays for as long as this process lives."""
    folder = tempfile.TemporaryDirectory(prefix="modeltool-")
    atexit.register(folder.cleanup)
    return folder


def import_as(path: Path, name: str, has_relative_imports: bool) -> ModuleType:
    if has_relative_imports:
        return _import_inside(path, name)
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        arguments, sys.argv = sys.argv, [str(path)]  # a training script may parse flags on import
        try:
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.argv = arguments
    return sys.modules[name]


def _import_inside(path: Path, name: str) -> ModuleType:
    """Import a file whose relative imports reach folders that have no `__init__.py`.

    Each folder above it becomes an empty package under `name`, so that any number of dots leads somewhere.
    """
    for number, folder in enumerate(reversed(path.parents)):
        name += f".folder{number}"
        package = sys.modules.setdefault(name, ModuleType(name))
        package.__path__ = [str(folder)]
    sys.modules.setdefault(name.partition(".")[0], ModuleType(name.partition(".")[0]))
    _search_also(path.parent.parent)
    return importlib.import_module(f"{name}.{path.stem}")


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def parse_arguments(pairs: Iterable[object]) -> dict[str, Any]:
    """Read KEY=VALUE texts. A value is a Python literal if it can be one, and otherwise stays text."""
    parsed = {}
    for pair in map(str, pairs):
        key, equals, text = pair.partition("=")
        if not equals or not key:
            raise InputError(f"Write the argument '{pair}' as KEY=VALUE.")
        try:
            parsed[key] = ast.literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
        except (ValueError, SyntaxError, TypeError):
            parsed[key] = text
    return parsed
