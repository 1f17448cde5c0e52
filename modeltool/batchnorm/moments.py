"""Per-channel mean and variance, pooled over batches in float64."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Moments:
    count: int
    mean: torch.Tensor
    squares: torch.Tensor  # Σ (x − mean)²

    @classmethod
    def of(cls, values: torch.Tensor) -> "Moments":
        var, mean = torch.var_mean(values.detach().double(), [0, *range(2, values.ndim)], correction=0)
        count = values.numel() // values.shape[1]
        return cls(count, mean.cpu(), var.cpu() * count)

    @property
    def variance(self) -> torch.Tensor:
        """The unbiased variance, as torch stores it."""
        return self.squares / max(1, self.count - 1)

    def __add__(self, other: "Moments") -> "Moments":
        """Pool two sets of values. The spread between their means counts too."""
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.count * other.count / count)
        return Moments(count, self.mean + gap * (other.count / count), squares)
