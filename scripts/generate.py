"""Write what follows from the options' declarations: docs/cli.md, and the stub of the typed keywords.

python scripts/generate.py
"""

import dataclasses
import inspect
import types
import typing
from pathlib import Path

import click

from modeltool.cli import flags
from modeltool.cli.main import main
from modeltool.options import groups, keywords
from modeltool.options.declare import Code, ReadBy
from modeltool.options.settings import GROUPS

ROOT = Path(__file__).resolve().parent.parent
# What a keyword takes, by the function that reads it. {0} is the type of one item.
ACCEPTED = {
    "listed": "{0} | Sequence[{0}]",
    "numbers": "{0} | str | Iterable[{0}]",
    "shapes": "str | Sequence[int] | Sequence[str | Sequence[int]]",
    "pairs": "str | Sequence[str] | Mapping[str, str]",
    "arguments": "Sequence[str] | Mapping[str, Any]",
    "path_text": "PathLike",
    "_words": "str | Sequence[{0}]",
    "_weighted": "str | Sequence[str] | Mapping[{0}, float]",
}
STUB_HEAD = """# Written by scripts/generate.py.
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from modeltool.core.files import PathLike
"""


def row(option: click.Option) -> str:
    value = "|".join(option.type.choices) if isinstance(option.type, click.Choice) else option.metavar or ""
    usage = f"{', '.join(option.opts + option.secondary_opts)} {value}".strip()
    return "| `{}` | {} |".format(*(text.replace("|", "\\|") for text in (usage, option.help)))


def table(rows: list[str]) -> str:
    return "\n".join(["| option | meaning |", "|---|---|", *rows]) if rows else ""


def reference() -> str:
    kinds = [kind for kind in vars(groups).values() if dataclasses.is_dataclass(kind)]
    shared = {flags.title_of(kind): flags.flags_of(kind) for kind in kinds if flags.title_of(kind)}
    sections = {
        title: [row(flag(click.Command("")).params[0]) for flag in group]
        for title, group in (shared | {"Report": [flags.VERBOSE], "Common": flags.COMMON}).items()
    }
    parts = ["# Command line", "Written by `scripts/generate.py`.", main.epilog.strip()]
    for name, command in main.commands.items():
        rows = [row(given) for given in command.params if isinstance(given, click.Option)]
        taken = [title for title, group in sections.items() if set(group) <= set(rows)]
        context = click.Context(command)
        arguments = [given.make_metavar(context) for given in command.params if isinstance(given, click.Argument)]
        parts += [f"## {name}", f"`{' '.join(['modeltool', name, *arguments])}`", inspect.cleandoc(command.help)]
        parts.append(table([text for text in rows if not any(text in sections[title] for title in taken)]))
        links = ", ".join(f"[{title.lower()}](#{title.lower()}-options)" for title in taken)
        parts.append(f"It takes these groups of options: {links}." * bool(links))
    parts += [f"## {title} options\n\n{table(rows)}" for title, rows in sections.items()]
    return "\n\n".join(filter(None, parts)) + "\n"


def accepted(kind: typing.Any) -> str:
    """The type that a caller may pass for an option of this declared type."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind in (Code, Code | None):
        return "str | Callable[..., Any]"
    if origin is typing.Annotated:
        reader = next((part.function.__name__ for part in parts if isinstance(part, ReadBy)), None)
        item = (*typing.get_args(parts[0]), str)[0]
        return ACCEPTED[reader].format(accepted(item)) if reader else accepted(parts[0])
    if origin in (typing.Union, types.UnionType):
        return accepted(parts[0])
    if dataclasses.is_dataclass(kind):
        return "Mapping[str, Any]"
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(repr, parts))}]"
    return "Sequence[Mapping[str, Any]]" if origin is tuple else kind.__name__


def stub() -> str:
    """A class for each group, and one for each function that joins them."""
    functions = {name: kind for name, kind in vars(keywords).items() if name.endswith("Keywords")}
    own = {option for kind in functions.values() for option in named_by_function(kind)}
    classes = {}
    for name, group in GROUPS.items():
        for declared in dataclasses.fields(group):
            title = f"_{declared.name.title()}Option" if declared.name in own else f"_{name.title()}"
            text = f'    {declared.name}: {accepted(declared.type)} | None\n    """{declared.metadata["help"]}"""\n'
            classes[title] = classes.get(title, "") + text
    parts = [STUB_HEAD, *(f"class {title}(TypedDict, total=False):\n{body}" for title, body in classes.items())]
    for name, kind in functions.items():
        bases = [f"_{group.title()}" for group in kind.groups]
        bases += [f"_{option.title()}Option" for option in sorted(own & kind.__annotations__.keys())]
        parts.append(f"class {name}({', '.join(bases)}): ...\n")
    return "\n".join(parts)


def named_by_function(kind: typing.Any) -> set[str]:
    options = {declared.name for group in kind.groups for declared in dataclasses.fields(GROUPS[group])}
    return options - kind.__annotations__.keys()


GENERATED = {ROOT / "docs/cli.md": reference, ROOT / "modeltool/options/keywords.pyi": stub}

if __name__ == "__main__":
    for path, text in GENERATED.items():
        path.write_text(text(), encoding="utf-8")
