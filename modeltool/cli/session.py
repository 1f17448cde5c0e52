"""What surrounds every command: the config, the streams, and the one place where errors become exit codes."""

import contextlib
import errno
import json
import logging
import os
import re
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from modeltool.cli.advice import for_this_command
from modeltool.cli.help import Overview
from modeltool.core.errors import InputError, ModeltoolError, brief, out_of_memory
from modeltool.core.files import check_output, keeping_inputs
from modeltool.core.messages import logger, show_progress
from modeltool.core.ranks import launched
from modeltool.core.text import printable
from modeltool.core.version import VERSION

if TYPE_CHECKING:
    from modeltool.reports.summary import Summary

Render = Callable[[Any], "str | Summary"]
_SECONDS_BETWEEN_LINES = 30


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        click.echo(f"Warning: {for_this_command(text)}" if record.levelno >= logging.WARNING else text, err=True)


class _NowAndThen(_Stderr):
    """For a log, such as CI's: every warning, and of the progress only enough to show that the job goes on."""

    def __init__(self) -> None:
        super().__init__(logging.DEBUG)
        self._start = self._last = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if record.levelno >= logging.WARNING:
            super().emit(record)
        elif now - self._last >= _SECONDS_BETWEEN_LINES:
            self._last = now
            minutes, seconds = divmod(int(now - self._start), 60)
            click.echo(f"[{minutes}:{seconds:02}] {printable(record.getMessage())}", err=True)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Stop the command. The standard handler would print a traceback for each line, and go on."""
        error = sys.exception()
        if not isinstance(error, OSError):
            raise
        logger.removeHandler(self)
        raise _cannot_log(self.baseFilename, error) from error


def _cannot_log(path: str, error: OSError) -> InputError:
    return InputError(f"Cannot write the log '{path}': {error.strerror}. Give --log-file another place.")


def _print(text: str) -> OSError | None:
    """Print the result, and return the error if stdout is full or closed."""
    if sys.stdout is None:
        return OSError(errno.EBADF, "it is closed")
    try:
        encoding = sys.stdout.encoding or "utf-8"
        click.echo(text.encode(encoding, "replace").decode(encoding))
    except OSError as error:
        sys.stdout = None  # or else Python would flush it again on leaving, and complain
        return error
    return None


def _fail(error: ModeltoolError, as_json: bool, exit_code: int | None = None) -> NoReturn:
    exit_code = exit_code or error.exit_code
    lines = [for_this_command(str(line)) for line in error.args]
    if as_json and launched().writes:
        _print(json.dumps({"error": "\n".join(lines), "exit_code": exit_code}))
    with contextlib.suppress(OSError):
        click.echo("Error: " + "\n".join(printable(line) for line in lines), err=True)
    raise SystemExit(exit_code)


def _explained(error: Exception) -> ModeltoolError:
    """The error to show for any exception."""
    if known := out_of_memory(error):
        return known
    if isinstance(error, ModeltoolError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InputError(f"Cannot write a scratch file: {error.strerror}. Free space, or set TMPDIR.")
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.ENAMETOOLONG) and error.filename:
        return InputError(f"Cannot open '{error.filename}': {error.strerror}.")
    if os.environ.get("MODELTOOL_DEBUG"):
        traceback.print_exception(error)
    return ModeltoolError(f"A fault in modeltool itself: {brief(error)}. Set MODELTOOL_DEBUG=1 for the traceback.")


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
        handler = _LogFile(check_output(Path(path)), encoding="utf-8", errors="replace")
    except OSError as error:
        raise _cannot_log(path, error) from error
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for log in (logger, only_file):
        log.addHandler(handler)
    try:
        only_file.info("modeltool %s: %s", VERSION, context.info_name)
        yield only_file
    except Exception as error:
        with contextlib.suppress(InputError):  # the first error is the one to show
            only_file.error("%s", error, exc_info=not isinstance(error, ModeltoolError))
        raise
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


@contextlib.contextmanager
def _streams() -> Iterator[None]:
    """Send warnings, and whatever the user's code or a library prints, to stderr. Only the report gets stdout."""
    is_watched = sys.stderr.isatty() and launched().writes
    handler = _Stderr(logging.INFO) if is_watched else _NowAndThen()
    if launched().writes:
        logger.addHandler(handler)
    logger.setLevel(handler.level)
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


class Commands(Overview):
    """Holds what Click prints by itself, such as help and usage errors, to the same rules as a command's output."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            sys.stdout = None
            _fail(InputError(f"Cannot print to stdout: {error.strerror}."), as_json=False)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            error.message = printable(error.message)  # type: ignore[misc]
            raise


def _text(rendered: "str | Summary") -> str:
    if isinstance(rendered, str):
        return rendered
    failures = [replace(failure, advice=for_this_command(failure.advice or "")) for failure in rendered.failures]
    summary = replace(rendered, failures=failures, doubt=for_this_command(rendered.doubt or ""))
    return summary.text(click.get_current_context().meta["verbose"])


def execute(work: Callable[[], Any], render: Render, as_json: bool) -> None:
    try:
        with keeping_inputs(), _log_file() as log, _streams():
            report = work()
            text = json.dumps(report.to_dict(), indent=2) if as_json else _text(render(report))
            log.info("Result:\n%s", text)
    except KeyboardInterrupt:
        _fail(ModeltoolError("Interrupted."), as_json, 128 + signal.SIGINT)
    except Exception as error:
        _fail(_explained(error), as_json)
    if launched().writes and (fault := _print(text if as_json else _coloured(text))):
        _fail(InputError(f"Cannot print the report to stdout: {fault.strerror}. Any output files are written."), False)
    raise SystemExit(getattr(report, "exit_code", 0 if getattr(report, "passed", True) else 1))


def on_model(
    command: Callable[..., Any], render: Render, model: str | None, flags: dict[str, Any], *sections: str
) -> None:
    """Run a command on a model, with the named sections of the config filling in the flags."""
    as_json = flags.pop("as_json")

    def work() -> Any:
        from modeltool.driver.defaults import with_config

        source, options = with_config(model, {k: None if v == () else v for k, v in flags.items()}, sections)
        return command(source, **options)

    execute(work, render, as_json)
