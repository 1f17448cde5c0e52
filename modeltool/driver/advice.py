"""Messages in the words of a config. They are written with flags, and `run` has keys in place of nearly all."""

import json
import re
import typing
from dataclasses import Field, dataclass, fields
from typing import Any

from modeltool.driver.config import SECTIONS, Config
from modeltool.options.declare import bare_type, flag_of
from modeltool.options.mentions import FLAG, flags_in

_FLAGS_OF_RUN = ("--device", "--end-to-end", "--no-floors", "--output", "--thumbnails")
_NEXT_WORD = re.compile(r" (?:'(?P<quoted>[^']*)'|(?P<word>\S*[\w*=]))")


@dataclass(frozen=True)
class _Key:
    section: str
    declared: Field[Any]
    is_on: bool = True  # what the flag of a switch sets


def _keys_by_flag() -> dict[str, list[_Key]]:
    keys: dict[str, list[_Key]] = {}
    for section, groups in SECTIONS.items():
        for declared in (declared for group in groups for declared in fields(group)):
            spelling = declared.metadata.get("flag")
            on, _, off = (spelling if isinstance(spelling, str) else flag_of(declared.name)).partition("/")
            keys.setdefault(on, []).append(_Key(section, declared))
            if bare_type(declared.type) is bool:
                keys.setdefault(off or f"--no-{on[2:]}", []).append(_Key(section, declared, is_on=False))
    return {flag: found for flag, found in keys.items() if flag not in _FLAGS_OF_RUN}


_KEYS = _keys_by_flag()


def in_config_words(text: str, config: Config) -> str:
    """Spell each flag as its key: "Pass --effort best" becomes 'Set [quantize] effort = "best"'."""
    named = [key.section for flag in flags_in(text) for key in _KEYS.get(flag, ())]

    def fit(key: _Key) -> tuple[int, bool, bool]:
        """Some flags stand for a key of several sections, such as --minutes."""
        is_set = key.declared.name in config.sections.get(key.section, {})
        return named.count(key.section), is_set, config.is_enabled(key.section)

    parts, done = [], 0
    for match in FLAG.finditer(text):
        if match["flag"] not in _KEYS:
            continue
        key = max(_KEYS[match["flag"]], key=fit)
        verb = {"Pass ": "Set ", "pass ": "set "}.get(match["verb"], "")
        value, end = _value_after(text, match.end(), key)
        parts += [text[done : match.start()], f"{verb}[{key.section}] {key.declared.name}"]
        if value:
            parts.append(f" = {value}")
        done = end
    return "".join([*parts, text[done:]])


def _value_after(text: str, start: int, key: _Key) -> tuple[str | None, int]:
    """The value that follows a flag, as TOML, and where it ends. A plain word is prose, unless it is a choice."""
    kind = bare_type(key.declared.type)
    if kind is bool:
        return json.dumps(key.is_on), start
    following = _NEXT_WORD.match(text, start)
    if following is None:
        return None, start
    word, choices = following["quoted"] or following["word"] or "", _choices(key.declared.type)
    is_prose = not following["quoted"] and re.fullmatch(r"[a-z]*|[-(].*", word)
    if is_prose and word not in (*choices, "none"):
        return None, start
    if kind in (int, float) or any(isinstance(choice, int) for choice in choices):
        return word, following.end()
    return json.dumps([word] if key.declared.metadata.get("multiple") else word, ensure_ascii=False), following.end()


def _choices(kind: object) -> list[object]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    return [choice for part in typing.get_args(kind) for choice in _choices(part)]
