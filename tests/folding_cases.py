"""Small models whose BN layers must fold, with the count, or must stay, with the reason."""

import torch
from support import Wired
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn
from torch.nn import BatchNorm1d, BatchNorm2d, Conv2d, Linear, Sequential, functional
from torchvision.ops import FrozenBatchNorm2d

IMAGE = (2, 4, 6, 6)


class PadsItself(Conv2d):
    def forward(self, x):
        return functional.conv2d(functional.pad(x, (0, 1, 0, 1)), self.weight, self.bias)


class IgnoresBias(Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight)


class NormThenMore(BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh() * 2


class MoreThenNorm(BatchNorm2d):
    def forward(self, x):
        return super().forward(x.relu())


def conv(**options):
    return Conv2d(4, 4, 3, **{"padding": 1} | options)


def pair(wiring, **more):
    return Wired(wiring, conv=conv(), bn=BatchNorm2d(4), **more)


def tied():
    model = pair(lambda m, x: m.bn(m.conv(x)).relu() + m.twin(x), twin=conv())
    model.twin.weight = model.conv.weight
    return model


def keeps_a_view(m, x):
    y = m.conv(x)
    view = y[:, :2]
    return m.bn(y).relu(), view


def adds_in_place(m, x):
    y = m.conv(x)
    y += x
    return m.bn(y).relu()


def overwrites_the_input(m, x):
    y = x.relu()
    normal = m.bn(y)
    y.mul_(2)
    return m.after(normal) + y


FOLDED = {
    "conv1d": (lambda: Sequential(nn.Conv1d(4, 6, 3), BatchNorm1d(6)), (2, 4, 9), 1),
    "conv3d": (lambda: Sequential(nn.Conv3d(2, 4, 3, bias=False), nn.BatchNorm3d(4)), (2, 2, 4, 4, 4), 1),
    "grouped": (lambda: Sequential(conv(groups=2, bias=False), BatchNorm2d(4)), IMAGE, 1),
    "depthwise": (lambda: Sequential(conv(groups=4), BatchNorm2d(4, eps=0.3)), IMAGE, 1),
    "no affine": (lambda: Sequential(conv(bias=False), BatchNorm2d(4, affine=False)), IMAGE, 1),
    "sync": (lambda: Sequential(conv(), nn.SyncBatchNorm(4)), IMAGE, 1),
    "frozen": (lambda: Sequential(conv(bias=False), FrozenBatchNorm2d(4), nn.ReLU()), IMAGE, 1),
    "transposed": (lambda: Sequential(nn.ConvTranspose2d(4, 4, 3, 2), BatchNorm2d(4)), IMAGE, 1),
    "transposed groups": (
        lambda: Sequential(nn.ConvTranspose2d(4, 6, 2, groups=2, bias=False), BatchNorm2d(6)),
        IMAGE,
        1,
    ),
    "linear": (lambda: Sequential(Linear(5, 5), BatchNorm1d(5)), (3, 5), 1),
    "tokens flattened": (lambda: Sequential(Linear(5, 6), nn.Flatten(0, 1), BatchNorm1d(6)), (2, 3, 5), 1),
    "tokens transposed": (
        lambda: Wired(lambda m, x: m.bn(m.fc(x).transpose(1, 2)), fc=Linear(5, 5), bn=BatchNorm1d(5)),
        (2, 5, 5),
        1,
    ),
    "pooled": (lambda: Sequential(conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), BatchNorm1d(4)), IMAGE, 1),
    "timm activation": (lambda: Sequential(conv(), BatchNormAct2d(4, act_layer=nn.SiLU)), IMAGE, 1),
    "own subclass": (lambda: Sequential(conv(), NormThenMore(4)), IMAGE, 1),
    "pads itself": (lambda: Sequential(PadsItself(4, 4, 2, bias=False), BatchNorm2d(4)), IMAGE, 1),
    "weight_norm": (lambda: Sequential(nn.utils.parametrizations.weight_norm(conv()), BatchNorm2d(4)), IMAGE, 1),
    "old weight_norm": (lambda: Sequential(nn.utils.weight_norm(conv(bias=False)), BatchNorm2d(4)), IMAGE, 1),
    "spectral_norm": (lambda: Sequential(nn.utils.parametrizations.spectral_norm(conv()), BatchNorm2d(4)), IMAGE, 1),
    "old spectral_norm": (lambda: Sequential(nn.utils.spectral_norm(conv()), BatchNorm2d(4)), IMAGE, 1),
    "declared out of order": (
        lambda: Wired(lambda m, x: m.bn(m.b(m.a(x).relu())), b=conv(), a=conv(), bn=BatchNorm2d(4)),
        IMAGE,
        1,
    ),
    "split parents": (lambda: Sequential(Sequential(nn.ReLU(), conv()), Sequential(BatchNorm2d(4))), IMAGE, 1),
    "forward conv": (lambda: Sequential(nn.ReLU(), BatchNorm2d(4), conv(padding=0, groups=2, bias=False)), IMAGE, 1),
    "forward reflect": (lambda: Sequential(BatchNorm2d(4), conv(padding_mode="reflect")), IMAGE, 1),
    "forward linear": (lambda: Sequential(BatchNorm2d(4), nn.Flatten(), nn.Dropout(), Linear(144, 3)), IMAGE, 1),
    "concat": (
        lambda: Wired(
            lambda m, x: m.bn(torch.cat([m.a(x), m.b(x)], 1)), a=conv(), b=Conv2d(4, 2, 1), bn=BatchNorm2d(6)
        ),
        IMAGE,
        1,
    ),
    "sum": (lambda: pair(lambda m, x: m.bn(m.conv(x) + m.other(x)), other=conv(bias=False)), IMAGE, 1),
    "two in a row": (lambda: Sequential(conv(), BatchNorm2d(4), BatchNorm2d(4)), IMAGE, 2),
    "into another BN": (lambda: Sequential(BatchNorm2d(4, affine=False), BatchNorm2d(4)), IMAGE, 1),
}
KEPT = {
    "tokens": (lambda: Sequential(Linear(5, 5), BatchNorm1d(5)), (2, 5, 5), "another axis"),
    "standardised": (lambda: Sequential(StdConv2d(4, 4, 3), BatchNorm2d(4)), IMAGE, "computed"),
    "ignores bias": (lambda: Sequential(IgnoresBias(4, 4, 3), BatchNorm2d(4)), IMAGE, "ignores its bias"),
    "activation inside": (lambda: Sequential(conv(), MoreThenNorm(4)), IMAGE, "relu"),
    "branch": (lambda: pair(lambda m, x: m.bn(y := m.conv(x)).relu() + y), IMAGE, "also feeds"),
    "a path not taken": (
        lambda: pair(lambda m, x: m.bn(m.conv(x)) if x.max() < 50 else m.conv(x)),
        IMAGE,
        "branches on values",
    ),
    "view": (lambda: pair(keeps_a_view), IMAGE, "also feeds"),
    "in place": (lambda: pair(adds_in_place), IMAGE, "also feeds"),
    "conv twice": (lambda: pair(lambda m, x: m.bn(m.conv(m.conv(x)))), IMAGE, "runs 2 times"),
    "one BN after two": (lambda: pair(lambda m, x: m.bn(m.conv(x)) * m.bn(m.b(x)), b=conv()), IMAGE, "runs 2 times"),
    "shared weights": (tied, IMAGE, "shared with"),
    "weight read": (lambda: pair(lambda m, x: m.bn(m.conv(x)) + m.conv.weight.data.mean()), IMAGE, "is read by"),
    "statistics read": (lambda: pair(lambda m, x: m.bn(m.conv(x)) * m.bn.running_var[0].item()), IMAGE, "is read by"),
    "zero padding": (lambda: Sequential(BatchNorm2d(4), conv()), IMAGE, "pads with zeros"),
    "input overwritten": (
        lambda: Wired(overwrites_the_input, bn=BatchNorm2d(4), after=Conv2d(4, 4, 1)),
        IMAGE,
        "changed in place",
    ),
    "no statistics": (lambda: Sequential(conv(), BatchNorm2d(4, track_running_stats=False)), IMAGE, "each batch"),
    "idle": (lambda: pair(lambda m, x: m.conv(x)), IMAGE, "did not run"),
    "dropped": (lambda: pair(lambda m, x: (m.bn(m.conv(x)), x)[1] * 2), IMAGE, "dropped"),
    "depends on the batch": (
        lambda: pair(lambda m, x: m.bn(m.conv(x)) if len(x) > 1 else m.conv(x)),
        IMAGE,
        "depends on the input",
    ),
}
