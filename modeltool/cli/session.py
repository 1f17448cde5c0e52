"""What surrounds every command: the config, the streams, and the one place where errors become exit codes."""

import contextlib
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

from modeltool.core.errors import ModeltoolError, brief
from modeltool.core.messages import logger, show_progress
from modeltool.core.ranks import launched
from modeltool.core.text import printable


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + printable(record.getMessage()), err=True)


def _fail(message: str, exit_code: int, as_json: bool) -> None:
    if as_json and launched().writes:
        click.echo(json.dumps({"error": message, "exit_code": exit_code}))
    click.echo("Error: " + "\n".join(map(printable, message.split("\n"))), err=True)
    raise SystemExit(exit_code)


@contextlib.contextmanager
def _streams() -> Iterator[None]:
    """Only the report reaches stdout. Whatever the user's code or a library prints goes to stderr."""
    handler, is_watched = _Stderr(), sys.stderr.isatty() and launched().writes
    if launched().writes:
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_watched else logging.WARNING)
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


def execute(work: Callable[[], Any], render: Callable[[Any], str], as_json: bool) -> None:
    try:
        with _streams():
            report = work()
            text = json.dumps(report.to_dict(), indent=2) if as_json else render(report)
    except ModeltoolError as error:
        _fail(str(error), error.exit_code, as_json)
    except KeyboardInterrupt:
        _fail("Interrupted.", 128 + signal.SIGINT, as_json)
    except MemoryError:
        _fail("Out of memory. Lower --batch-size, or use a larger machine.", 2, as_json)
    except Exception as error:
        if os.environ.get("MODELTOOL_DEBUG"):
            traceback.print_exc()
        _fail(f"A fault in modeltool itself: {brief(error)}. Set MODELTOOL_DEBUG=1 for the traceback.", 4, as_json)
    if launched().writes:
        encoding = sys.stdout.encoding or "utf-8"
        click.echo(text.encode(encoding, "replace").decode(encoding))
    raise SystemExit(0 if getattr(report, "passed", True) else 1)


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
