"""Sharing work between the processes that `torchrun` starts."""

import os
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def writes(self) -> bool:
        return self.index == 0

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, in rank order, on every rank."""
        if self.count == 1:
            return [item]
        import torch.distributed as distributed

        items = [item] * self.count
        distributed.all_gather_object(items, item)
        return items


ALONE = Ranks()


def launched() -> Ranks:
    """This process's place, from the environment that torchrun sets."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ALONE
    return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def join(device: str) -> tuple[Ranks, str]:
    """Join the process group if there is one. A plain `cuda` becomes this rank's own GPU."""
    ranks = launched()
    if ranks.count == 1:
        return ALONE, device
    import atexit

    import torch
    import torch.distributed as distributed

    from modeltool.core.devices import torch_device

    if device == "cuda":
        device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    place = torch_device(device)
    if place.type == "cuda":
        torch.cuda.set_device(place)
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")  # only CPU objects are gathered, whatever computed them
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
    return ranks, device
