"""Which layers of a 4-bit generative model get 8 bits: a space for the search, and what each budget asks of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from modeltool.core.search import Demands, search
from modeltool.quantization.generative.candidates import Candidates

Wide = tuple[str, ...]  # the layers with 8 bits

_SHARE_IN_8_BITS = 1 / 8  # of the weights beside the head, without a budget
_BYTES_MORE = 0.5  # for each weight that goes from 4 bits to 8


@dataclass(frozen=True)
class Widths:
    candidates: Candidates
    start: Wide = ()

    @property
    def changes(self) -> list[str]:
        return list(self.candidates.sizes)

    def changed(self, plan: Wide, change: str) -> Wide:
        return (*plan, change)

    def noise(self, plan: Wide) -> float:
        wide = set(plan)
        return sum(loss for layer, loss in self.candidates.losses.items() if layer not in wide)

    def affected_by(self, change: str) -> Iterable[str]:
        return ()

    def weights(self, plan: Wide) -> int:
        return sum(self.candidates.sizes[layer] for layer in plan)

    def usual(self) -> Wide:
        """As many weights get 8 bits as the head has, and a part of the rest."""
        head, total = self.candidates.sizes[self.candidates.head], sum(self.candidates.sizes.values())
        most = head + _SHARE_IN_8_BITS * (total - head)
        return self._search(Demands(allows=lambda plan: self.weights(plan) <= most, least_worth=0))

    def smallest(self, is_close: Callable[[Wide], bool]) -> Wide:
        return self._search(Demands(is_close))

    def within(self, most_bytes: float, size_of: Callable[[Wide], int]) -> Wide:
        """The most faithful that fit. A layer that is too large for the room that is left is passed over."""
        room = (most_bytes - size_of(self.start)) / _BYTES_MORE
        demands = Demands[Wide](
            fits=lambda plan: size_of(plan) <= most_bytes, allows=lambda plan: self.weights(plan) <= room, least_worth=0
        )
        return self._search(demands)

    def _search(self, demands: Demands[Wide]) -> Wide:
        return search(self, demands, self.weights).plan
