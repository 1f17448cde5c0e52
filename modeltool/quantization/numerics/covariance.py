"""The covariance of a layer's input patches, gathered in a stream."""

from itertools import pairwise

import torch

_ROWS_A_PRODUCT = 1024  # fewer make the matrix products wait on memory
_STRIP = 384
# Damping, as a constant and as a multiple of columns / rows: of each column's own variance, and of the mean one.
_OWN_DAMPING, _SHARED_DAMPING = (0.003, 0.05), (0.001, 0.02)


class Covariance:
    """Keeps the diagonal blocks of Σ (x − c)(x − c)ᵀ for each group. Only their lower triangles are computed."""

    def __init__(self, columns: int, widest: int) -> None:
        count = -(-columns // widest)
        self._edges = [columns * at // count for at in range(count + 1)]
        self._waiting: list[torch.Tensor] = []
        self._sums: list[torch.Tensor] = []
        self.rows = 0

    def add(self, patches: torch.Tensor) -> None:
        """Count patches, given as groups × rows × columns."""
        self._waiting.append(patches)
        if len(patches) > 1 or sum(part.shape[1] for part in self._waiting) >= _ROWS_A_PRODUCT:
            self._flush()

    def _flush(self) -> None:
        patches = torch.cat(self._waiting, dim=1) if len(self._waiting) > 1 else self._waiting[0].contiguous()
        self._waiting = []
        if not self._sums:
            # Summing around a rough centre keeps float32 from cancelling when the true mean comes off.
            self._centre = patches.mean(1, keepdim=True)
            self._total = torch.zeros_like(self._centre)
            self._sums = [patches.new_zeros(len(patches), b - a, b - a) for a, b in pairwise(self._edges)]
        patches -= self._centre
        self._total += patches.sum(1, keepdim=True)
        self.rows += patches.shape[1]
        for (start, end), block in zip(pairwise(self._edges), self._sums, strict=True):
            part = patches[:, :, start:end]
            if len(part) > 1:
                block.baddbmm_(part.mT, part)
                continue
            for at in range(0, end - start, _STRIP):
                upto = at + _STRIP
                block[0, at:upto, :upto].addmm_(part[0, :, at:upto].T, part[0, :, :upto])

    def damped(self, centred: bool) -> list[torch.Tensor]:
        """Positive definite blocks. `centred` leaves out the mean, for a layer whose bias absorbs its error."""
        if self._waiting:
            self._flush()
        offset = self._total / self.rows
        blocks = []
        for (start, end), total in zip(pairwise(self._edges), self._sums, strict=True):
            drift, mean = offset[:, :, start:end], (offset + self._centre)[:, :, start:end]
            block = (total.tril() + total.tril(-1).mT) / self.rows - drift.mT * drift
            block = block if centred else block + mean.mT * mean
            diagonal = block.diagonal(dim1=1, dim2=2).clamp_(min=0)
            # Few rows for each column make the off-diagonal terms noise, so those fade as the rows run short.
            own, shared = (base + rate * (end - start) / self.rows for base, rate in (_OWN_DAMPING, _SHARED_DAMPING))
            diagonal += own * diagonal + shared * diagonal.mean(1, keepdim=True) + 1e-20
            blocks.append(block)
        return blocks
