"""Finding the model's weights among everything else that a training run saved."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from modeltool.core.errors import InputError, nearest, some
from modeltool.core.limits import MAX_NESTING, MAX_TENSORS, check_limit
from modeltool.load.checkpoint.calling import joined
from modeltool.load.checkpoint.files.unpickle import Placeholder

_TRAINING_STATE = re.compile(
    r"(.*_)?(optim\w*|opt|sched\w*|scaler|amp|rng\w*|random\w*|loops|callbacks|message_hub|meta|"
    r"criterion|loss\w*|metrics?|history|hyper_parameters|hparams|args|config|cfg)(_.*)?",
    re.IGNORECASE,
)
_AVERAGE = re.compile(r"(^|[._])(ema|swa)([._]|$)", re.IGNORECASE)
_WEIGHT_NAME = re.compile(r"weight|bias|\.")

State = Mapping[str, Any]


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Placeholder):
        return None if value.is_module else value.entries or as_mapping(value.state)
    return value if isinstance(value, Mapping) else None


def find_states(root: Any, source: object) -> dict[str, Any]:
    """Every state dict and pickled module in the file, by its dotted key. The top level has the key ''."""
    found = dict(_walk(root, "", 0, set(), source))
    # Stray tensors, such as a best score or class weights, only count when there is nothing better.
    weighty = {key: state for key, state in found.items() if _looks_like_weights(state)}
    found = weighty or found
    split = {}
    for key, state in found.items():
        split.update(_split_averaged(key, state))
    return split


def _walk(value: Any, key: str, depth: int, seen: set[int], source: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module) or (isinstance(value, Placeholder) and value.is_module):
        yield key, value
        return
    entries = as_mapping(value)
    if entries is None and isinstance(value, list | tuple) and len(value) <= 16:
        entries = dict(enumerate(value))
    if not entries or id(value) in seen:
        return
    seen.add(id(value))
    check_limit(depth, MAX_NESTING, "levels of nesting", source)
    if any(isinstance(name, str) and isinstance(item, torch.Tensor) for name, item in entries.items()):
        check_limit(len(entries), MAX_TENSORS, "tensors", source)
        yield key, entries
    for name, item in entries.items():
        is_extra = str(name).endswith("_extra_state")
        if not isinstance(item, torch.Tensor) and not is_extra and not _TRAINING_STATE.fullmatch(str(name)):
            yield from _walk(item, joined(key, str(name)), depth + 1, seen, source)


def _looks_like_weights(state: Any) -> bool:
    if not isinstance(state, Mapping):
        return True
    names = [str(name) for name, item in state.items() if isinstance(item, torch.Tensor)]
    return any(_WEIGHT_NAME.search(name) and not name.endswith("weights") for name in names)


def _split_averaged(key: str, state: Any) -> dict[str, Any]:
    """Split a state dict that holds both a model and its moving average, as Lightning modules often do."""
    if isinstance(state, Mapping):
        heads = dict.fromkeys(str(name).partition(".")[0] for name in state if "." in str(name))
        parts = {head: subtree(state, head) for head in heads} if len(heads) <= 8 else {}
        averaged = [head for head in parts if _AVERAGE.search(head)]
        raw = [h for h in parts if h not in averaged and any(_mirrors(parts[a], parts[h]) for a in averaged)]
        if raw:
            return {joined(key, head): parts[head] for head in raw + averaged}
    return {key: state}


def _mirrors(average: State, raw: State) -> bool:
    return any(all(prefix + name in average for name in raw) for prefix in ("", "module.", "ema_model."))


def subtree(state: State, head: str) -> Any:
    def below(entries: State) -> Any:
        inside = [name for name in entries if isinstance(name, str) and f"{name}.".startswith(f"{head}.")]
        return OrderedDict((name[len(head) + 1 :], entries[name]) for name in inside)

    part = below(state)
    part._metadata = below(getattr(state, "_metadata", {}))
    return part


def choose_state(states: Mapping[str, Any], root: Any, key: str | None, source: object) -> tuple[str, Any]:
    if key is not None:
        return key, states[key] if key in states else _follow(states, root, key, source)
    if not states:
        raise InputError(f"'{source}' holds no state dict. Save one with torch.save(model.state_dict(), path).")
    # A pickled module beside a state dict is only a copy of it, unless it is the moving average.
    usable = {k: s for k, s in states.items() if not isinstance(s, Placeholder) or _AVERAGE.search(k)}
    usable = usable or dict(states)
    if len(usable) > 1:
        choices = some((f"--key {name or repr('')}" for name in usable), 12)
        raise InputError(f"'{source}' holds several sets of weights. Choose one: {choices}.")
    return next(iter(usable.items()))


def _follow(states: Mapping[str, Any], root: Any, key: str, source: object) -> Any:
    """Look up a --key that the search did not offer: an entry that it skipped, or a prefix in a state dict."""
    value, rest = root, key
    while rest and (entries := as_mapping(value)) is not None:
        head = next((n for n in entries if isinstance(n, str) and f"{rest}.".startswith(f"{n}.")), None)
        value, rest = (subtree(entries, rest), "") if head is None else (entries[head], rest[len(head) + 1 :])
    entries = as_mapping(value)
    if not rest and entries and any(isinstance(item, torch.Tensor) for item in entries.values()):
        return entries
    choices = some(name or "'' (the top level)" for name in states) or "none"
    raise InputError(f"'{source}' has no weights under '{key}'.{nearest(key, states)} Choices: {choices}.")
