"""The help: commands by their job, a screen of common options for -h, and all of them in groups for --help."""

import inspect
from dataclasses import dataclass
from typing import Any

import click

JOBS = {
    "Make a model to ship": ("quantize", "prune", "finetune", "export"),
    "Check a model": ("eval", "compare", "bench", "predict"),
    "Repeat it all, as in CI": ("init", "run"),
    "Look inside": ("inspect", "params", "analyze", "data-stats"),
    "Change a checkpoint": ("recalibrate-bn", "absorb-bn", "dequantize"),
    "Set up": ("doctor", "completion"),
}
_START = (
    "modeltool quantize model.pth --calib images/   # writes model.int8.onnx",
    "modeltool quantize -h                          # --help has every option",
)
OWN = "Options"
_SECTIONS = (OWN, "Precision", "Budget", "Data", "Calibration", "Model", "Preprocessing", "Output", "Scoring", "Export")
_WIDEST_CHOICES = 24


@dataclass(frozen=True)
class Brief:
    """What -h shows of a command."""

    flags: str
    examples: tuple[str, ...]  # the arguments


BRIEFS = {
    "quantize": Brief(
        "--calib --data --output --target --bits --max-drop --arch --verbose",
        ("model.pth --calib images/ --data val/", "best.pt --calib images/ --target litert"),
    ),
    "prune": Brief(
        "--calib --data --output --speedup --max-drop --minutes --arch --device",
        ("model.pth --calib train/ --data val/ --speedup 1.5",),
    ),
    "finetune": Brief(
        "--calib --data --output --bits --max-drop --minutes --arch --device",
        ("model.pth --calib train/ --data val/ --bits 4",),
    ),
    "export": Brief(
        "--output --target --data --input-shape --arch --end-to-end",
        ("model.pth", "model.pth --arch net.py:Net --input-shape 1x3x224x224"),
    ),
    "eval": Brief(
        "--data --baseline --max-drop --limit --per-class --arch --verbose",
        ("model.pth --data val/", "model.int8.onnx --data val/ --baseline model.pth"),
    ),
    "compare": Brief(
        "--data --max-drop --tolerance --layers --backends --arch --verbose",
        ("model.pth model.int8.onnx --data val/", "model.pth model.onnx --layers"),
    ),
    "bench": Brief("--batch-size --threads --device --operators --input-shape", ("model.onnx model.int8.onnx",)),
    "predict": Brief("--output --task --threshold --classes --arch --json", ("model.int8.onnx photo.jpg",)),
    "init": Brief("--calib --data --target --arch --output --force", ("model.pth --calib images/ --data val/",)),
    "run": Brief("--output --device --dry-run --no-cache --thumbnails --verbose", ("", "ci/modeltool.toml --dry-run")),
    "inspect": Brief("--arch --key --trust-pickle --json", ("model.pth",)),
    "params": Brief("--sort --depth --diff --name --format", ("model.pth --sort bytes", "model.pth --depth 2")),
    "analyze": Brief("--calib --top --bits --target --arch", ("model.pth --calib images/",)),
    "data-stats": Brief("--resize --crop --limit --json", ("train/ --resize 256 --crop 224",)),
    "recalibrate-bn": Brief("--calib --data --output --blend --arch", ("model.pth --calib images/ --data val/",)),
    "absorb-bn": Brief("--output --keep-bn --arch --input-shape --verbose", ("model.pth",)),
    "dequantize": Brief("--output --data --arch", ("model.int8.onnx",)),
    "doctor": Brief("--device --json", ("--device cuda",)),
    "completion": Brief("", ("bash",)),
}


class Flag(click.Option):
    """An option that knows the heading under which --help lists it."""

    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


def _row(option: click.Option) -> tuple[str, str]:
    value, text = option.metavar or "", option.help or ""
    if isinstance(option.type, click.Choice):
        value = "|".join(option.type.choices)
        if len(value) > _WIDEST_CHOICES:
            value, text = "NAME", f"{text} One of {', '.join(option.type.choices)}."
    return f"{', '.join(option.opts + option.secondary_opts)} {value}".strip(), text


def _write_examples(formatter: click.HelpFormatter, title: str, lines: tuple[str, ...]) -> None:
    with formatter.section(title):
        for line in lines:
            formatter.write(f"{' ' * formatter.current_indent}{line.strip()}\n")  # unwrapped, so that it can be pasted


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["is_brief"] = "--help" not in args
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        brief, flags = BRIEFS[str(self.name)], [option for option in self.params if isinstance(option, Flag)]
        _write_examples(formatter, "Examples", tuple(f"modeltool {self.name} {line}" for line in brief.examples))
        if not ctx.meta.get("is_brief"):
            for section in dict.fromkeys([*_SECTIONS, *(flag.section for flag in flags)]):
                if rows := [_row(flag) for flag in flags if flag.section == section]:
                    with formatter.section(section):
                        formatter.write_dl(rows)
        elif flags:
            by_spelling = {spelling: flag for flag in flags for spelling in flag.opts}
            with formatter.section("Common options"):
                formatter.write_dl([_row(by_spelling[spelling]) for spelling in brief.flags.split()])
            formatter.write_paragraph()
            formatter.write_text(f"modeltool {self.name} --help lists all {len(flags)} options.")


class Overview(click.Group):
    command_class = Command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_examples(formatter, "Start here", _START)
        width = max(map(len, self.commands))
        for job, names in JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), _first_line(self.commands[name])) for name in names])
        formatter.write_dl([("  --version".ljust(width + 2), "Show the version.")])


def _first_line(command: click.Command) -> str:
    return inspect.cleandoc(command.help or "").partition("\n")[0]
