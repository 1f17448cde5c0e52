"""Windows neither removes, renames nor replaces a file that is open or mapped. Linux can tell when it would refuse."""

import os
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import modeltool

_PACKAGE = os.path.dirname(modeltool.__file__) + os.sep
_watching = []


def _in_use():
    mapped = (line.split(maxsplit=5)[5:] for line in Path("/proc/self/maps").read_text().splitlines())
    found = {path for paths in mapped for path in paths}
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {path for path in found if not path.endswith(" (deleted)")}  # TemporaryFile works on Windows too


def _audit(event, arguments):
    if event not in ("shutil.rmtree", "os.remove", "os.rename") or not _watching:
        return
    if event == "os.remove" and arguments[1] not in (None, -1):  # a step of rmtree
        return
    callers = [frame for frame in traceback.extract_stack() if frame.filename.startswith(_PACKAGE)]
    if not callers or "filelock" in sys._getframe(1).f_code.co_filename:  # it has other code for Windows
        return
    touched = [os.path.realpath(path) for path in arguments[: 2 if event == "os.rename" else 1]]
    for used in _in_use():
        if any(used == path or used.startswith(path + os.sep) for path in touched):
            places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in callers[-4:])
            _watching[-1].append(f"{event} while {used} is in use, at {places}")


if sys.platform == "linux":
    sys.addaudithook(_audit)


@contextmanager
def refusals():
    """Collects what modeltool does to files, within the block, that Windows would refuse."""
    _watching.append(found := [])
    try:
        with mock.patch("modeltool.backends.onnxruntime.session._MAPPING_LOCKS_FILES", True):  # as it is there
            yield found
    finally:
        _watching.pop()
