"""Mending the names in a state dict. Only whole components are ever stripped."""

import re
from collections.abc import Iterable, Mapping
from os.path import commonprefix

from modeltool.core.errors import InputError
from modeltool.options.filters import names_match

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PREFIXES = ("module", "model")
_NOT_THE_MODEL = re.compile(
    r"(criterion|loss\w*|\w+_loss|(train_|val_|valid_|test_)?(metrics?|acc|accuracy))\..*|steps|n_averaged"
)


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def common_prefixes(names: Iterable[str]) -> list[str]:
    """List the prefixes that all names share: '', 'a.' and 'a.b.' if they start with 'a.b.'."""
    shared = commonprefix([name.split(".")[:-1] for name in names])
    return ["".join(f"{part}." for part in shared[:count]) for count in range(len(shared) + 1)]


def is_bookkeeping(name: str) -> bool:
    """Whether a key looks like the state of a loss or a metric, which a training framework saves beside the model."""
    return _NOT_THE_MODEL.fullmatch(name) is not None


def wrapper_prefix(names: Iterable[str]) -> str:
    """Find the prefix that DDP or a training framework added to every key."""
    return [p for p in common_prefixes(names) if all(part in _PREFIXES for part in p.split(".")[:-1])][-1]


def mend(names: Mapping[str, str], rename: Mapping[str, str], drop: tuple[str, ...]) -> dict[str, str]:
    """Apply --drop, then --rename, to the values of a map from the file's names to ours."""
    for pattern in drop:
        kept = {old: new for old, new in names.items() if not any(names_match(key, (pattern,)) for key in (old, new))}
        if len(kept) == len(names):
            raise InputError(f"--drop '{pattern}' matches no key. See the keys with: modeltool params")
        names = kept
    for before, after in rename.items():
        renamed = {old: renamed_key(new, before, after) for old, new in names.items()}
        if renamed == names:
            raise InputError(f"--rename '{before}={after}' changes no key. OLD must be whole components.")
        names = renamed
    seen: dict[str, str] = {}
    for old, new in names.items():
        if seen.setdefault(new, old) != old:
            raise InputError(f"The keys '{seen[new]}' and '{old}' would both be '{new}'. Use --drop on one.")
    return dict(names)


def renamed_key(name: str, before: str, after: str) -> str:
    """Replace the first run of components equal to `before`. An empty `before` adds a prefix."""
    before, after = before.strip("."), after.strip(".")
    if not before:
        return f"{after}.{name}".strip(".")
    return f".{name}.".replace(f".{before}.", f".{after}." if after else ".", 1).strip(".")
