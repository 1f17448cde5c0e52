"""The order of the samples in training."""

import numpy as np
import pytest

from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source
from modeltool.options.groups import DataOptions
from modeltool.training.shuffling import shuffled

LENGTHS = np.random.default_rng(0).integers(4, 60, 900)


def texts(**labels):
    def tokens(at):
        return {
            "input_ids": np.array([*range(at, at + LENGTHS[at] - 1), 2]),
            "attention_mask": np.ones(LENGTHS[at], int),
        }

    spec = InputSpec(tuple(TensorSpec(name, (FREE, FREE), "int64") for name in tokens(0)))
    return Data("texts", Source(len(LENGTHS), tokens, str, **labels), np.arange(len(LENGTHS)), spec, DataOptions())


@pytest.mark.parametrize("epoch", [0, 1])
def test_texts_of_many_lengths_fill_their_batches(epoch):
    batches = list(shuffled(texts(labels=np.arange(len(LENGTHS)) % 7), epoch))
    assert sorted(np.concatenate([batch.ids for batch in batches])) == list(range(len(LENGTHS)))
    assert len(batches) < 45 and max(len(batch.ids) for batch in batches) == 32
    for batch in batches:
        tokens = batch.inputs["input_ids"]
        assert np.array_equal(tokens[:, 0], batch.ids) and (tokens[:, -1] == 2).all()
        assert (LENGTHS[batch.ids] <= 1.15 * tokens.shape[1]).all() and list(batch.targets) == list(batch.ids % 7)


def test_texts_with_a_label_for_each_token_stay_whole():
    for batch in shuffled(texts(target=lambda at: np.zeros(LENGTHS[at], int)), 0):
        assert (LENGTHS[batch.ids] == batch.inputs["input_ids"].shape[1]).all()
