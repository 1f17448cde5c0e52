"""torch Datasets, DataLoaders and plain iterables of batches."""

import copy
import functools
import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, brief, nearest, some
from modeltool.core.messages import logger
from modeltool.core.usercode import user_code
from modeltool.load.data.arrays import Keys, choose_keys, to_numpy
from modeltool.load.data.source import LABEL_NAMES, LabelColumns, ReadRequest, Source, spread
from modeltool.load.data.streams import GLIMPSED_WHOLE, RawBatch, spooled, stacked_if_alike


@dataclass(frozen=True, eq=False)
class Loader:
    """A torch Dataset, which is read in batches, by lists of sample numbers."""

    size: int
    batches: Callable[[Sequence[Sequence[int]]], Iterator[RawBatch]]
    batch_size: int | None = None
    labels: np.ndarray | None = None
    index_names: tuple[str, ...] | None = None
    label_keys: Sequence[str] = ()  # the parts of a batch that are its labels
    columns: LabelColumns | None = None


def from_object(given: Any, request: ReadRequest, limit: int | None) -> Loader | Source:
    """Number the samples of a Dataset, a DataLoader or an iterable of batches. Of a stream, `limit` are kept."""
    import torch
    from torch.utils import data

    def parsed(batches: Iterable[Any]) -> Iterator[RawBatch]:
        with user_code("Reading a batch from the data"):
            for batch in batches:
                yield _parse(batch, request)

    loader = given if isinstance(given, data.DataLoader) else None
    if loader is not None and loader.num_workers and not _can_reach_workers(loader):
        given = loader = copy.copy(loader)
        loader.num_workers, loader.timeout = 0, 0
    dataset: Any = given if loader is None else loader.dataset
    is_stream = isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__")
    with torch.random.fork_rng([]):
        torch.manual_seed(request.options.seed)  # a stream or sampler that shuffles gives each model the same samples
        if loader is not None and not is_stream and loader.batch_sampler is not None:
            with user_code("Reading the loader's sampler"):
                numbers, batch_size = _sampled(loader)
        elif loader is None and not is_stream and hasattr(given, "__getitem__") and not isinstance(given, list):
            numbers, batch_size = list(range(len(dataset))), None
        elif isinstance(given, Iterable):
            stream = data.DataLoader(given, collate_fn=_collate) if isinstance(given, data.IterableDataset) else given
            return spooled(parsed(stream), limit, request.options.seed)
        else:
            raise InputError(f"Cannot read data from a {type(given).__name__}. Pass a Dataset or a DataLoader.")
    settings: dict[str, Any] = {"num_workers": request.options.workers or 0, "collate_fn": _collate}
    if loader is not None:
        settings = {name: getattr(loader, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
        settings["multiprocessing_context"] = loader.multiprocessing_context if loader.num_workers else None
    elif settings["num_workers"] and not _can_reach_workers(data.DataLoader(dataset)):
        settings["num_workers"] = 0
    # Samples may differ in length, so each is collated alone, unless the user's function is there to pad them.
    is_padded = loader is not None and loader.collate_fn is not data.default_collate and batch_size != 1

    def batches(wanted: Sequence[Sequence[int]]) -> Iterator[RawBatch]:
        # Our own plan can shuffle and shard, and it neither pads nor drops a sample.
        plan = [[numbers[at] for at in batch] for batch in wanted]
        if is_padded:
            return parsed(data.DataLoader(dataset, batch_sampler=plan, **settings))
        singles = parsed(data.DataLoader(dataset, batch_sampler=[[key] for batch in plan for key in batch], **settings))
        return (_joined(list(islice(singles, len(batch)))) for batch in plan)

    targets: Any = getattr(dataset, "targets", None)
    has_targets = hasattr(targets, "__len__") and len(targets) == len(dataset) > 0
    labels = to_numpy(targets)[numbers] if has_targets and isinstance(targets[0], int | np.integer) else None
    names = tuple(map(str, dataset.classes)) if isinstance(getattr(dataset, "classes", None), list) else None
    found = Loader(len(numbers), batches, batch_size)
    return _with_columns(found, {"labels": labels, "index_names": names}) if numbers else found


def _with_columns(loader: Loader, declared: dict[str, Any]) -> Loader:
    """Offer the other parts of a batch as labels. What the data set `declared` is about the usual ones."""
    keys = next(loader.batches([[0]])).keys

    def read(names: Sequence[str]) -> dict[str, Any]:
        is_usual = tuple(names) == keys.labels[:1] and (not keys.are_stated or len(keys.others) == 1)
        return {"label_keys": tuple(names), **(declared if is_usual else {})}

    @functools.cache
    def few() -> RawBatch:
        return next(loader.batches([spread(loader.size, GLIMPSED_WHOLE).tolist()]))

    def glimpse(name: str) -> np.ndarray:
        return stacked_if_alike(few().others[name])

    return replace(loader, columns=LabelColumns(keys.others, keys.labels, keys.are_stated, read, glimpse))


def _can_reach_workers(loader: Any) -> bool:
    """Workers that are not forked, as on macOS and Windows, are sent a pickle, which cannot hold a lambda."""
    if (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork":
        return True
    try:
        with open(os.devnull, "wb") as nowhere:
            pickle.dump((loader.dataset, loader.collate_fn, loader.worker_init_fn), nowhere, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # each kind of object fails in its own way
        logger.info("The data cannot be sent to workers (%s), so this process reads it", brief(error))
        return False
    return True


def _joined(singles: list[RawBatch]) -> RawBatch:
    """One batch, whose inputs and labels are lists with an entry for each sample."""
    first = singles[0]
    inputs = {key: [single.inputs[key][0] for single in singles] for key in first.inputs}
    others = {key: [single.others[key][0] for single in singles] for key in first.others}
    return RawBatch(inputs, others, first.keys)


def _sampled(loader: Any) -> tuple[list[Any], int | None]:
    """Each sample that the loader draws from, once, and its batch size."""
    from torch.utils import data

    sampler, batch_size = (getattr(loader.batch_sampler, name, None) for name in ("sampler", "batch_size"))
    if isinstance(sampler, data.WeightedRandomSampler):
        drawn = sampler.weights.nonzero().flatten().tolist()
    elif isinstance(sampler, data.RandomSampler | data.DistributedSampler):
        drawn = list(range(len(getattr(sampler, "data_source", loader.dataset))))
    elif sampler is not None:
        drawn = list(sampler)
    else:
        batches = list(loader.batch_sampler)
        drawn, batch_size = [key for batch in batches for key in batch], max(map(len, batches), default=None)
    return sorted({key.item() if hasattr(key, "item") else key for key in drawn}), batch_size


def _collate(samples: list[Any]) -> Any:
    from torch.utils.data import default_collate

    def arrays(item: Any) -> Any:
        if isinstance(item, tuple | list):
            return tuple(map(arrays, item))
        return np.array(item) if hasattr(item, "getbands") else item

    return default_collate([arrays(sample) for sample in samples])


def _parse(batch: Any, request: ReadRequest) -> RawBatch:
    """Tell a batch's inputs from the rest. Of a tuple, the parts after the inputs go by their number, from 1."""
    count = 1
    rest: Sequence[Any] = ()
    if isinstance(batch, tuple | list):
        nested = isinstance(batch[0], Mapping | tuple | list)
        count = 1 if nested else max(1, len(request.model_inputs) or len(batch) - 1)
        batch, rest = batch[0] if count == 1 else batch[:count], tuple(batch[count:])
    inputs, beside = _inputs_of(batch, request)
    if not all(hasattr(value, "shape") and value.ndim for value in inputs.values()):
        raise InputError("A batch must be a tensor, or a tuple or dict of tensors, with the labels last.")
    size = len(next(iter(inputs.values())))
    after = _named_parts(rest, count + 1, size)
    others = {key: value for key, value in (beside | after).items() if _has_a_value_each(value)}
    keys = _keys_among(list(inputs), list(others), [key for key in after if key in others], request)
    inputs, others = ({key: to_numpy(value) for key, value in side.items()} for side in (inputs, others))
    others = {key: value for key, value in others.items() if len(value) == size or key in keys.labels}
    return RawBatch(inputs, others, replace(keys, others=tuple(others)))


def _inputs_of(given: Any, request: ReadRequest) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs, and what else a dict holds beside them."""
    if not isinstance(given, Mapping):
        return {f"arr_{at}": item for at, item in enumerate(given if isinstance(given, tuple | list) else [given])}, {}
    arrays = {str(key): value for key, value in given.items() if hasattr(value, "shape")}
    present = tuple(key for key in request.options.label_key if key in arrays)
    keys = choose_keys(list(arrays), request, "a batch", present)
    return {key: arrays[key] for key in keys.inputs}, {key: arrays[key] for key in keys.others}


def _named_parts(parts: Sequence[Any], first_number: int, size: int) -> dict[str, Any]:
    """A dict among the parts gives its entries their names, and a tuple is unpacked."""
    flat = [item for part in parts for item in (part if _is_tuple_of_arrays(part, size) else [part])]
    named: dict[str, Any] = {}
    for number, part in enumerate(flat, first_number):
        named |= {str(key): value for key, value in part.items()} if isinstance(part, Mapping) else {str(number): part}
    return named


def _is_tuple_of_arrays(part: Any, size: int) -> bool:
    """Whether it holds several batches of labels. A list with an array for each sample, as of boxes, does not."""
    is_sequence = isinstance(part, tuple | list) and len(part) > 1
    return is_sequence and all(hasattr(item, "shape") and tuple(item.shape[:1]) == (size,) for item in part)


def _has_a_value_each(part: Any) -> bool:
    if hasattr(part, "shape"):
        return len(part.shape) > 0
    return isinstance(part, list | tuple) and len(part) > 0 and np.isscalar(part[0])


def _keys_among(inputs: list[str], others: list[str], after: list[str], request: ReadRequest) -> Keys:
    """The labels are those that are stated, or have a usual name, or come right after the inputs."""
    stated = request.label_keys(others.__contains__)
    for key in stated:
        if key not in others:
            raise InputError(f"A batch has no labels '{key}'.{nearest(key, others)} It has: {some(others) or 'none'}.")
    usual = [key for name in LABEL_NAMES for key in others if key.lower() == name]
    following = [key for key in after[:1] if key.isdecimal() or len(after) == 1]
    return Keys(inputs, tuple(others), stated or tuple(usual + following)[:1], bool(stated))
