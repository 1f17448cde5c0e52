"""Held-out samples stay held out, and every choice keeps the classes in proportion."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

from modeltool.core.spec import InputSpec
from modeltool.load.data import streams
from modeltool.load.data.open import open_data
from modeltool.options.groups import DataOptions

X, Y = torch.arange(200.0)[:, None], torch.tensor([0] * 150 + [1] * 48 + [2] * 2)
SET = torch_data.TensorDataset(X, Y)


class Stream(torch_data.IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return (SET[at % 200] for at in self.order())


def opened(given, **options):
    return open_data(given, InputSpec(), DataOptions(**options))


def seen(data, **options):
    return sorted(int(row[0]) for batch in data.batches(**options) for row in batch.inputs["input"])


def loader(**options):
    return torch_data.DataLoader(SET, **options)


ODD = list(range(1, 200, 2))
SOURCES = {
    "subset": (lambda: loader(batch_size=7, sampler=torch_data.SubsetRandomSampler(ODD)), ODD),
    "weighted": (lambda: loader(batch_size=7, sampler=torch_data.WeightedRandomSampler(X[:, 0] % 2, 300)), ODD),
    "repeats": (lambda: loader(batch_size=7, sampler=ODD * 2, drop_last=True), ODD),
    "batches": (lambda: loader(batch_sampler=[ODD[:60], ODD[40:]]), ODD),
    "shuffling stream": (lambda: Stream(lambda: random.sample(ODD, 100)), ODD),
    "arrays": (lambda: (X, Y), list(range(200))),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_split_is_disjoint_in_every_epoch(name):
    make, everything = SOURCES[name]
    rest, part = opened(make()).split(20)
    held = seen(part)
    for _ in range(2):
        assert len(held) == 20 and seen(part) == held
        assert sorted(seen(rest, shuffle=True) + held) == everything


@pytest.mark.parametrize("seed", range(20))
def test_a_hold_out_is_in_proportion_and_leaves_every_class(seed):
    rest, part = opened((X, Y), seed=seed).split(120)
    assert np.abs(np.bincount(Y[part.indices], minlength=3) - [90, 28.8, 1.2]).max() < 2
    assert set(Y[rest.indices].tolist()) == {0, 1, 2}


def test_a_sorted_stream_is_not_cut_at_its_start():
    assert 8 <= sum(number >= 150 for number in seen(opened(Stream(lambda: range(200)), limit=60))) <= 22
    assert sum(number >= 150 for number in seen(opened(Stream(lambda: range(200))).at_most(60))) == 15


def test_an_endless_stream_ends_under_a_limit(monkeypatch):
    monkeypatch.setattr(streams, "MOST_SCANNED", 300)
    assert opened(Stream(itertools.count), limit=10).size == 10
