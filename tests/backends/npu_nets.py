"""Small networks with the shapes of those that run on NPUs. Each has random weights and BN statistics."""

import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 8, 5, 2), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(unit(8, 8, activation=nn.ReLU6), unit(8, 8, activation=nn.Identity))
        self.classify = nn.Linear(8, 10)

    def forward(self, image):
        features = self.stem(image)
        return self.classify((features + self.branch(features)).relu().mean((2, 3)))


class Gated(nn.Module):
    """Hard-swish, SiLU, and squeeze-and-excite with both kinds of gate."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 8, 3, 2, activation=nn.Hardswish), unit(8, 8, groups=8, activation=nn.SiLU))
        self.hard = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.soft = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
        self.widen = unit(8, 16, 1, activation=nn.Hardswish)
        self.classify = nn.Sequential(nn.Linear(16, 16), nn.Hardswish(), nn.Linear(16, 10))

    def forward(self, image):
        features = self.stem(image)
        features = features * self.hard(features)
        features = features * self.soft(features.mean((2, 3)))[:, :, None, None]
        return self.classify(self.widen(features).mean((2, 3)))


class Spotter(nn.Sequential):
    """A keyword spotter's depthwise network, on 49 frames of 10 coefficients."""

    def __init__(self, width=8, blocks=1):
        first = nn.Conv2d(1, width, (10, 4), 2, (5, 1))
        body = [part for _ in range(blocks) for part in (unit(width, width, groups=width), unit(width, width, 1))]
        head = nn.AvgPool2d((25, 5)), nn.Flatten(), nn.Linear(width, 12), nn.Softmax(1)
        super().__init__(first, nn.BatchNorm2d(width), nn.ReLU(), *body, *head)


class Waves(nn.Module):
    """Convolutions along time, a BN that cannot fold, and a dense layer on each step."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(4, 8, 5, 2, 2), nn.PReLU(8), nn.BatchNorm1d(8), nn.Tanh())
        self.read = nn.Linear(8, 5)

    def forward(self, samples):
        return self.read(self.body((samples - 0.5) / 2).transpose(1, 2))


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = unit(3, 8, activation=nn.LeakyReLU)
        self.middle = nn.Sequential(nn.AvgPool2d(2), unit(8, 8))
        self.up = nn.ConvTranspose2d(8, 4, 2, 2)
        self.mask = nn.Conv2d(28, 3, 1)

    def forward(self, image):
        fine = self.down(image)
        coarse = self.middle(fine)
        larger = [functional.interpolate(coarse, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        return self.mask(torch.cat([fine, self.up(coarse), *larger], 1))


class Table(nn.Module):
    """A detector's table: boxes in pixels of a large picture, beside scores."""

    def __init__(self):
        super().__init__()
        self.body = unit(3, 8, 3, 2, activation=nn.SiLU)
        self.boxes, self.scores = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 3, 1)
        self.register_buffer("cells", torch.arange(64.0).expand(1, 4, 64) / 2)

    def forward(self, image):
        features = self.body(image)
        boxes = (self.boxes(features).flatten(2) + self.cells) * 20
        return torch.cat([boxes, self.scores(features).flatten(2).sigmoid()], 1).transpose(1, 2)


SHAPES = {
    Residual: (3, 16, 16),
    Gated: (3, 16, 16),
    Spotter: (1, 49, 10),
    Waves: (4, 32),
    Segmenter: (3, 16, 16),
    Table: (3, 16, 16),
}


def seeded(kind, *args):
    torch.manual_seed(0)
    network = kind(*args).eval()
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.1, 0.5)
            norm.weight.data.uniform_(0.5, 1.5)
            norm.bias.data.normal_(0, 0.2)
    return network
