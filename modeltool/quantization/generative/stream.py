"""Taking passages through a transformers model one block at a time.

Nothing here knows an architecture. The model's own forward runs, with the blocks that are done stood in for.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import nn
from torch.nn.utils import parametrize

from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.data.passages import Passage


class ReachedError(Exception):
    """A hook raises this to end a forward pass that has shown all that is needed."""


class Stream:
    def __init__(self, original: TorchGenerator, passages: Sequence[Passage]) -> None:
        self._original, self._inputs = original, [original.inputs(passage) for passage in passages]
        self._done: list[nn.Module] = []
        # For each passage, the latest output of each stack of blocks. A block that is done gives that back at once.
        self._outputs: list[dict[type, Any]] = [{} for _ in passages]

    def run(self, block: nn.Module) -> Iterator[int]:
        """Run the next block on each passage, and yield the passage's number. The stream stays before the block."""
        return self._run(block, advances=False)

    def advance(self, block: nn.Module) -> Iterator[int]:
        """The same, and the block is then done."""
        yield from self._run(block, advances=True)
        self._done.append(block)

    def _run(self, block: nn.Module, advances: bool) -> Iterator[int]:
        latest: dict[type, Any] = {}  # the outputs of the passage in hand

        def stand_in(kind: type, *_: object, **__: object) -> Any:
            return latest[kind]

        def stop(_block: nn.Module, _: object, output: Any) -> None:
            latest[type(block)] = output
            raise ReachedError

        with ExitStack() as changes, parametrize.cached():
            changes.enter_context(block.register_forward_hook(stop))
            for done in self._done:
                changes.enter_context(patch.object(done, "forward", partial(stand_in, type(done))))
            for at, (given, kept) in enumerate(zip(self._inputs, self._outputs, strict=True)):
                latest.update(kept)
                with suppress(ReachedError):
                    self._original.forward(given)
                if advances:
                    kept.update(latest)
                yield at
