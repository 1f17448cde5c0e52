"""What surrounds every command: the config, the streams, and the one place where errors become exit codes."""

import contextlib
import errno
import json
import logging
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import click

from modeltool.core.errors import InputError, ModeltoolError, brief
from modeltool.core.messages import logger, show_progress
from modeltool.core.ranks import launched
from modeltool.core.text import printable
from modeltool.core.version import VERSION


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + printable(record.getMessage()), err=True)


def _fail(message: str, exit_code: int, as_json: bool) -> NoReturn:
    if as_json and launched().writes:
        click.echo(json.dumps({"error": message, "exit_code": exit_code}))
    click.echo("Error: " + "\n".join(map(printable, message.split("\n"))), err=True)
    raise SystemExit(exit_code)


@contextlib.contextmanager
def _log_file() -> Iterator[logging.Logger]:
    """Open --log-file, and yield a logger for what only it gets: the command, its result and its error."""
    context, only_file = click.get_current_context(), logging.Logger("file")
    only_file.addHandler(logging.NullHandler())
    if (path := context.meta.get("log_file")) is None or not launched().writes:
        yield only_file
        return
    try:
        if os.path.isfile(path) and os.path.getsize(path):
            with open(path, "rb") as file:
                if not re.match(rb"\d{4}-\d\d-\d\d \S+ INFO modeltool", file.read(64)):  # it may be an input
                    raise InputError(f"'{path}' exists, and is no log of modeltool's. Give --log-file another name.")
        handler = logging.FileHandler(path, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write the log '{path}': {error.strerror}. Give --log-file another place.") from error
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for one in (logger, only_file):
        one.addHandler(handler)
    only_file.info("modeltool %s: %s", VERSION, context.info_name)
    try:
        yield only_file
    except Exception as error:
        only_file.error("%s", error, exc_info=not isinstance(error, ModeltoolError))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()


@contextlib.contextmanager
def _streams() -> Iterator[None]:
    """Send warnings, and whatever the user's code or a library prints, to stderr. Only the report gets stdout."""
    is_watched = sys.stderr.isatty() and launched().writes
    handler = _Stderr(logging.INFO if is_watched else logging.WARNING)
    if launched().writes:
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate, token = False, show_progress.set(is_watched)
    # Leave through Python on SIGTERM too, so that half-written scratch files are removed.
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
        show_progress.reset(token)
        logger.removeHandler(handler)
        logger.propagate = True


def _coloured(text: str) -> str:
    """Colour the verdicts. Click strips the colours again where stdout is no terminal."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    for word, colour in (("PASSED", "green"), ("FAILED", "red")):
        text = re.sub(rf"\b{word}\b", click.style(word, colour, bold=True), text)
    return text


def execute(work: Callable[[], Any], render: Callable[[Any], str], as_json: bool) -> None:
    try:
        with _log_file() as log, _streams():
            report = work()
            text = json.dumps(report.to_dict(), indent=2) if as_json else render(report)
            log.info("Result:\n%s", text)
    except ModeltoolError as error:
        _fail(str(error), error.exit_code, as_json)
    except KeyboardInterrupt:
        _fail("Interrupted.", 128 + signal.SIGINT, as_json)
    except MemoryError:
        _fail("Out of memory. Lower --batch-size, or use a larger machine.", 2, as_json)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _fail(f"Cannot write a scratch file: {error.strerror}. Free space, or set TMPDIR.", 2, as_json)
        if os.environ.get("MODELTOOL_DEBUG"):
            traceback.print_exc()
        _fail(f"A fault in modeltool itself: {brief(error)}. Set MODELTOOL_DEBUG=1 for the traceback.", 4, as_json)
    if launched().writes:
        encoding = sys.stdout.encoding or "utf-8"
        click.echo((text if as_json else _coloured(text)).encode(encoding, "replace").decode(encoding))
    raise SystemExit(getattr(report, "exit_code", 0 if getattr(report, "passed", True) else 1))


def on_model(
    command: Callable[..., Any], render: Callable[[Any], str], model: str | None, flags: dict[str, Any], *sections: str
) -> None:
    """Run a command on a model, with the named sections of the config filling in the flags."""
    as_json = flags.pop("as_json")

    def work() -> Any:
        from modeltool.pipeline.defaults import with_config

        source, options = with_config(model, {k: None if v == () else v for k, v in flags.items()}, sections)
        return command(source, **options)

    execute(work, render, as_json)
