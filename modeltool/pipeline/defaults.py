"""Applying the current folder's config to a single command."""

from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError
from modeltool.core.files import sha256
from modeltool.pipeline.config import CONFIG_NAME, Config, find_config, read_config

_MENDING = ("key", "rename", "drop")
# A flag on the left replaces the source that the config's settings on the right describe.
_GOES_WITH = {
    "data": ("split", "labels", "label_key", "input_key", "holdout"),
    "calib": ("calib_split", "holdout"),
    "holdout": ("calib",),
    "arch": ("arch_args",),
}


def with_config(model: str | None, flags: dict[str, Any], sections: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """The model, and the options: flags first, then the config if it describes this model.

    `flags` names every option that the command takes, with None for those that were not given.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    file = find_config(Path())
    if file is None:
        if model is None:
            raise InputError(f"Name a MODEL, or run this in a folder with a {CONFIG_NAME}.")
        return model, given
    config = read_config(file)
    relation = "same" if model is None else _relation(model, config)
    if relation == "other":
        return model or "", given
    ignored = {name for flag, names in _GOES_WITH.items() if flag in given for name in names}
    ignored |= set(_MENDING if relation == "derived" else ())
    defaults = {k: v for k, v in config.options("model", *sections).items() if k in flags and k not in ignored}
    if "arch_args" in given:
        given["arch_args"] = defaults.get("arch_args", {}) | given["arch_args"]
    return model or config.model, defaults | given


def _relation(model: str, config: Config) -> str:
    from modeltool.models.opening import own_manifest

    own = Path(config.model)
    if model == config.model or (own.exists() and Path(model).exists() and own.samefile(model)):
        return "same"
    manifest = own_manifest(model)
    is_derived = manifest is not None and (sha256(own) if own.exists() else config.model) in manifest.origins
    return "derived" if is_derived else "other"
