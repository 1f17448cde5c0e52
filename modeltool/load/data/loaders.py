"""torch Datasets, DataLoaders and plain iterables of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.usercode import user_code
from modeltool.load.data.arrays import choose_keys, to_numpy
from modeltool.load.data.source import ReadRequest

RawBatch = tuple[dict[str, np.ndarray], Any]


@dataclass(frozen=True, eq=False)
class Loader:
    """Data that comes in batches, by lists of sample numbers or, where `size` is None, in its own order."""

    size: int | None
    batches: Callable[[Sequence[Sequence[int]] | None], Iterator[RawBatch]]
    batch_size: int | None = None
    labels: np.ndarray | None = None
    index_names: tuple[str, ...] | None = None


def from_object(given: Any, request: ReadRequest, batch_size: int) -> Loader:
    from torch.utils import data

    def parsed(batches: Iterable[Any]) -> Iterator[RawBatch]:
        with user_code("Reading a batch from the data"):
            for batch in batches:
                yield _parse(batch, request)

    loader = given if isinstance(given, data.DataLoader) else None
    dataset: Any = loader.dataset if loader is not None else given
    if loader is None and isinstance(dataset, data.IterableDataset):
        return Loader(None, lambda _: parsed(data.DataLoader(dataset, batch_size, collate_fn=_collate)))
    whole_set = data.SequentialSampler | data.RandomSampler | data.DistributedSampler
    if loader is not None:
        is_indexed = loader.batch_size is not None and isinstance(loader.sampler, whole_set)
    else:
        is_indexed = hasattr(given, "__getitem__") and hasattr(given, "__len__") and not isinstance(given, list)
    if not is_indexed:
        if not isinstance(given, Iterable):
            raise InputError(f"Cannot read data from a {type(given).__name__}. Pass a Dataset or a DataLoader.")
        again = list(given) if isinstance(given, Iterator) else given  # several passes may be needed
        return Loader(None, lambda _: parsed(again))

    def batches(wanted: Sequence[Sequence[int]] | None) -> Iterator[RawBatch]:
        # Our own sampler can shuffle and shard, and it neither pads nor drops a sample.
        settings: dict[str, Any] = {"num_workers": request.options.workers or 0, "collate_fn": _collate}
        if loader is not None:
            settings = {name: getattr(loader, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
        return parsed(data.DataLoader(dataset, batch_sampler=wanted, **settings))  # type: ignore[arg-type]

    targets, classes = getattr(dataset, "targets", None), getattr(dataset, "classes", None)
    has_targets = hasattr(targets, "__len__") and len(targets) == len(dataset)  # type: ignore[arg-type]
    labels = to_numpy(targets) if has_targets and isinstance(targets[0], int | np.integer) else None  # type: ignore[index]
    names = tuple(map(str, classes)) if isinstance(classes, list) else None
    return Loader(len(dataset), batches, loader.batch_size if loader is not None else None, labels, names)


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
