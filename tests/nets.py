"""A small classifier of a user's own, for --arch."""

from torch import nn


class Net(nn.Module):
    def __init__(self, classes=4, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.attn_module = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.attn_module(x)).relu().mean((2, 3)))
