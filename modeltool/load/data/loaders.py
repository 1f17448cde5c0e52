"""torch Datasets, DataLoaders and plain iterables of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.usercode import user_code
from modeltool.load.data.arrays import choose_keys, to_numpy
from modeltool.load.data.source import ReadRequest, Source
from modeltool.load.data.streams import spooled

RawBatch = tuple[dict[str, np.ndarray], Any]


@dataclass(frozen=True, eq=False)
class Loader:
    """A torch Dataset, which is read in batches, by lists of sample numbers."""

    size: int
    batches: Callable[[Sequence[Sequence[int]]], Iterator[RawBatch]]
    batch_size: int | None = None
    labels: np.ndarray | None = None
    index_names: tuple[str, ...] | None = None


def from_object(given: Any, request: ReadRequest, limit: int | None) -> Loader | Source:
    """Number the samples of a Dataset, a DataLoader or an iterable of batches. Of a stream, `limit` are kept."""
    import torch
    from torch.utils import data

    def parsed(batches: Iterable[Any]) -> Iterator[RawBatch]:
        with user_code("Reading a batch from the data"):
            for batch in batches:
                yield _parse(batch, request)

    loader = given if isinstance(given, data.DataLoader) else None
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
    return Loader(len(numbers), batches, batch_size, labels, names)


def _joined(singles: list[RawBatch]) -> RawBatch:
    """One batch, whose inputs and labels are lists with an entry for each sample."""
    inputs, labels = zip(*singles, strict=True)
    rows: dict[str, Any] = {key: [sample[key][0] for sample in inputs] for key in inputs[0]}
    return rows, None if labels[0] is None else [label[0] for label in labels]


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
    label = None
    if isinstance(batch, tuple | list):
        nested = isinstance(batch[0], Mapping | tuple | list)
        count = 1 if nested else max(1, len(request.model_inputs) or len(batch) - 1)
        label = batch[count] if len(batch) > count else None
        batch = batch[0] if count == 1 else batch[:count]
    if isinstance(batch, Mapping):
        arrays = {key: value for key, value in batch.items() if hasattr(value, "shape")}
        keys, label_key = choose_keys(list(arrays), request, "a batch")
        inputs, label = {key: arrays[key] for key in keys}, arrays.get(label_key, label)
    else:
        inputs = {f"arr_{at}": item for at, item in enumerate(batch if isinstance(batch, tuple | list) else [batch])}
    if not all(hasattr(value, "shape") and value.ndim for value in inputs.values()):
        raise InputError("A batch must be a tensor, or a tuple or dict of tensors, with the labels last.")
    is_numeric = hasattr(label, "shape") or (isinstance(label, list | tuple) and np.isscalar(label[0]))
    return {key: to_numpy(value) for key, value in inputs.items()}, to_numpy(label) if is_numeric else None
