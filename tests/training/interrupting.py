"""Stopping a training run in the middle, as Ctrl-C does."""

from contextlib import contextmanager

import pytest

from modeltool.training import loop


@contextmanager
def killed_at_step(monkeypatch, number):
    """The training inside the block saves its state at every step, and must be interrupted at this one."""
    step = loop._Run._step

    def step_until_killed(run, group):
        if run.state.step == number:
            raise KeyboardInterrupt
        return step(run, group)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Run, "_step", step_until_killed)
        patch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
        yield
