"""Keeping a run's folder true to the latest run, however that ends."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from modeltool.core.errors import ModeltoolError, brief
from modeltool.core.files import cannot_write, keeping_inputs, write_text
from modeltool.driver.config import CONFIG_NAME
from modeltool.driver.ownership import is_ours
from modeltool.driver.publish import set_aside, uninterrupted
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    FORMATS,
)

RUN_MANIFEST_VERSION = 1
REPORTS = ("report.json", "report.html", "report.md", "junit.xml", "manifest.json")
RECORDS = ("plan.json", "training.csv", "history.csv")
_FILES = "|".join(re.escape(kind.suffix) for kind in FORMATS if kind.suffix and kind.basis is not Basis.MODULE)
_FOLDERS = "|".join(kind.name for kind in FORMATS if kind.generates)  # of a folder that a run only judged
_PRECISION = r"\.(int|fp)\d+"
_MODEL = rf"(({_PRECISION})?({_FILES})|{_PRECISION}|\.({_FOLDERS}))"  # what follows the stem
_STOPPED = "The run is still going, or was stopped."

# From the cause and the exit status to the text of each report.
Unfinished = Callable[[str, int | None], Mapping[str, str]]


@dataclass(frozen=True)
class RunFolder:
    path: Path
    config: str  # the config file's name; configs that share a folder keep their own models in it
    stem: str | None  # of the model, where the config could be read

    def lock(self) -> FileLock:
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / ".lock")

    def manifest(self, passed: bool, model: str | None, **facts: object) -> str:
        document = {"version": RUN_MANIFEST_VERSION, "passed": passed, "model": model, "config": self.config, **facts}
        return json.dumps(document, indent=2, default=str) + "\n"

    def withdraw(self) -> bool:
        """Set the earlier models aside and remove their reports. Returns whether there were any."""
        ours = [path for name in REPORTS if is_ours(path := self.path / name)]
        models = self._earlier_models()
        if ours or models:
            with self.lock(), uninterrupted():
                for path in models:
                    set_aside(path)
                for path in ours:
                    path.unlink(missing_ok=True)
        return bool(ours or models)

    def _earlier_models(self) -> list[Path]:
        """Our deployable files of this model at any precision, and those that this config made last time."""
        names = [re.escape(self.stem) + _MODEL] if self.stem else []
        with keeping_inputs(apart=True), contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            earlier = json.loads((self.path / "manifest.json").read_bytes())
            if earlier["passed"] and earlier.get("config", CONFIG_NAME) == self.config:
                names += [re.escape(name) for name in earlier["outputs"] if name not in (*REPORTS, *RECORDS)]
        found = (path for path in self.path.glob("*") if any(re.fullmatch(name, path.name) for name in names))
        return [path for path in found if path.suffix not in (".data", ".json") and is_ours(path)]

    def mark_unfinished(self, texts: Mapping[str, str]) -> None:
        with self.lock():
            for name, text in {**texts, "manifest.json": self.manifest(False, None, outputs={})}.items():
                if not (self.path / name).exists() or is_ours(self.path / name):
                    write_text(self.path / name, text)


@contextlib.contextmanager
def occupied(folder: RunFolder, unfinished: Unfinished) -> Iterator[None]:
    """Withdraw the last run's results before this one starts, since a kill leaves no chance to do it afterwards."""
    try:
        is_used = folder.withdraw()
        if is_used:
            folder.mark_unfinished(unfinished(_STOPPED, None))
    except OSError as error:
        raise cannot_write(folder.path, error) from error
    try:
        yield
    except Exception as error:
        is_known = isinstance(error, ModeltoolError)
        texts = unfinished(str(error) if is_known else brief(error), getattr(error, "exit_code", 4))
        with contextlib.suppress(OSError, ModeltoolError):  # the first error is the one to show
            if is_used:
                folder.mark_unfinished(texts)
        raise
