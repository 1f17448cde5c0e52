"""The commands. Each imports its library function only when it runs, so that --help is quick."""

import functools
from typing import Any

import click

import modeltool
from modeltool.cli.flags import CALIB, DATA, DEVICE, OUTPUT, VERBOSE, choice, option, switch, using, value
from modeltool.cli.session import Commands, execute, on_model
from modeltool.core.targets import TARGETS, USUAL_TARGET
from modeltool.core.version import VERSION
from modeltool.options import groups
from modeltool.options.regime import FinetuneOptions, PruneOptions

SAMPLES = (groups.Sampling, groups.Preprocessing)
CALIBRATED = (CALIB, DATA, groups.DataOptions)
QUANTIZED = (groups.PrecisionOptions, groups.Filter, groups.ExportOptions, groups.ModelOptions, DEVICE)
JUDGED = (groups.FloorOptions, groups.ScoreOptions)
other_argument = click.argument("other", required=False, type=click.Path(readable=False))
model_argument = click.argument("model", required=False, type=click.Path(readable=False))


_EPILOG = """MODEL is a checkpoint, an .onnx or .tflite file, or hf:owner/name. Leave it out to use the folder's
modeltool.toml.

Exit status: 0 done; 1 a gate or comparison failed; 2 bad input; 3 a missing device or runtime; 4 a fault in modeltool.
"""


@click.group(
    cls=Commands, epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(VERSION, prog_name="modeltool")
def main() -> None:
    """From a trained PyTorch checkpoint to a small, fast and verified model."""


@main.command()
@model_argument
@using(groups.ModelOptions)
def inspect(model: str | None, **flags: Any) -> None:
    """Show what a model file holds, and what was done to it."""
    from modeltool.cli.text.models import inspect_text

    on_model(modeltool.inspect, inspect_text, model, flags)


@main.command()
@model_argument
@using(
    value("--sort", "KEY", "name, count, bytes, min, max, mean, std, l1, l2, sparsity or change."),
    value("--depth", "N", "Show a tree of modules N deep, with MACs and activation memory.", type=click.IntRange(1)),
    switch("--bn-view", "Show each BN layer's mean, variance, scale and shift."),
    switch("--channel-norms", "Add the L2 norm of each output channel."),
    value("--diff", "OTHER", "Show how each tensor differs from that of another model."),
    switch("--wide", "Show every column."),
    choice("--format", "table markdown csv json", "Default: table.", "style"),
    groups.Filter,
    groups.ModelOptions,
)
def params(model: str | None, style: str | None, wide: bool | None, **flags: Any) -> None:
    """Report on the parameters that pass the filters."""
    from modeltool.cli.text.models import params_text

    flags["as_json"] |= style == "json"
    on_model(modeltool.params, functools.partial(params_text, style=style or "table", wide=bool(wide)), model, flags)


@main.command("recalibrate-bn")
@model_argument
@using(OUTPUT, groups.RecalibrateOptions, *CALIBRATED, *JUDGED, groups.Filter, groups.ModelOptions, DEVICE, VERBOSE)
def recalibrate_bn(model: str | None, **flags: Any) -> None:
    """Re-estimate BatchNorm statistics on data."""
    from modeltool.reports.float_models import recalibrate_summary

    on_model(modeltool.recalibrate_bn, recalibrate_summary, model, flags, "data", "eval", "recalibrate", "gates")


@main.command("absorb-bn")
@model_argument
@using(
    OUTPUT,
    switch("--keep-bn", "Leave the layers as identities, so the result loads into your unmodified class."),
    switch("--keep-affine", "Fold only the statistics, and leave scale and shift for further training."),
    groups.Filter,
    groups.ModelOptions,
    DATA,
    *SAMPLES,
    VERBOSE,
)
def absorb_bn(model: str | None, **flags: Any) -> None:
    """Fold BatchNorm into its neighbours."""
    from modeltool.reports.float_models import absorb_summary

    on_model(modeltool.absorb_bn, absorb_summary, model, flags, "data", "absorb", "gates")


@main.command()
@model_argument
@using(OUTPUT, groups.FormatOptions, groups.BudgetOptions, *CALIBRATED, *JUDGED, *QUANTIZED, VERBOSE)
def quantize(model: str | None, **flags: Any) -> None:
    """Make a model smaller and faster, with 8 bits or fewer.

    With --calib it writes an ONNX or LiteRT file, or a folder for onnxruntime-genai, and without it a checkpoint.
    """
    from modeltool.reports.quantization import quantize_summary

    on_model(modeltool.quantize, quantize_summary, model, flags, "data", "eval", "export", "quantize", "gates")


@main.command()
@model_argument
@using(OUTPUT, PruneOptions, *CALIBRATED, *JUDGED, groups.ExportOptions, groups.ModelOptions, DEVICE, VERBOSE)
def prune(model: str | None, **flags: Any) -> None:
    """Make a model faster by removing channels and heads.

    It needs no labels. The result is a float ONNX file, which quantize takes next.
    """
    from modeltool.reports.pruning import prune_summary

    on_model(modeltool.prune, prune_summary, model, flags, "data", "eval", "export", "prune", "gates")


@main.command()
@model_argument
@using(OUTPUT, FinetuneOptions, groups.BudgetOptions, *CALIBRATED, *JUDGED, *QUANTIZED, VERBOSE)
def finetune(model: str | None, **flags: Any) -> None:
    """Win back by training what fewer bits or pruning lose.

    With --bits it writes an ONNX model, and otherwise a checkpoint. Phases and regularizers come from the config.
    """
    from modeltool.reports.float_models import finetune_summary

    flags |= {"phases": None, "regularizers": None}
    on_model(
        modeltool.finetune, finetune_summary, model, flags, "data", "eval", "export", "quantize", "finetune", "gates"
    )


@main.command()
@model_argument
@using(
    value("--top", "N", "How many layers to show. Default: 20.", type=click.IntRange(1)),
    *CALIBRATED,
    groups.OutputOptions,
    *QUANTIZED,
)
def analyze(model: str | None, top: int | None, **flags: Any) -> None:
    """Rank the layers by the error that quantizing causes."""
    from modeltool.cli.text.analysis import analyze_text

    render = functools.partial(analyze_text, top=top or 20)
    on_model(modeltool.analyze, render, model, flags, "data", "eval", "export", "quantize")


@main.command()
@model_argument
@using(OUTPUT, DATA, *SAMPLES, groups.FloorOptions, groups.ModelOptions, VERBOSE)
def dequantize(model: str | None, **flags: Any) -> None:
    """Turn a quantized model back into float."""
    from modeltool.reports.float_models import dequantize_summary

    on_model(modeltool.dequantize, dequantize_summary, model, flags, "data", "gates")


@main.command()
@model_argument
@using(
    OUTPUT,
    choice("--target", "litert", "Write a float .tflite file. Default: ONNX."),
    groups.ExportOptions,
    groups.OutputOptions,
    DATA,
    *SAMPLES,
    groups.ModelOptions,
    VERBOSE,
)
def export(model: str | None, **flags: Any) -> None:
    """Write a float ONNX or LiteRT file, and check it."""
    from modeltool.reports.float_models import export_summary

    on_model(modeltool.export, export_summary, model, flags, "data", "eval", "export", "gates")


@main.command()
@click.argument("model", type=click.Path(readable=False))
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...", type=click.Path(readable=False))
@using(
    value("-o --output", "FOLDER", "Draw each picture's answer into this folder."),
    *(groups.OutputOptions, groups.Preprocessing, groups.ModelOptions, DEVICE),
)
def predict(model: str, inputs: tuple[str, ...], **flags: Any) -> None:
    """Print a model's answers to pictures, sounds or texts."""
    from modeltool.cli.text.predictions import predict_text

    on_model(
        lambda source, **given: modeltool.predict(source, *inputs, **given), predict_text, model, flags, "data", "eval"
    )


@main.command("eval")
@model_argument
@using(
    *(DATA, *SAMPLES, groups.ScoreOptions),
    value("--baseline", "MODEL", "Report the paired difference from this model."),
    value("--max-drop", "POINTS", "With --baseline: exit 1 past this loss.", type=float),
    value("--predictions", "FILE.csv", "Write a row for each sample."),
    choice("--dtype", "fp32 fp16 bf16", "The precision to run a checkpoint in."),
    groups.ModelOptions,
    DEVICE,
    VERBOSE,
)
def evaluate(model: str | None, **flags: Any) -> None:
    """Measure accuracy and loss on labelled data."""
    from modeltool.reports.measurements import eval_summary

    on_model(modeltool.evaluate, eval_summary, model, flags, "data", "eval", "gates")


@main.command()
@model_argument
@other_argument
@using(
    groups.CompareOptions,
    switch("--layers", "Find the first layer that diverges."),
    value("--save", "FILE.npz", "Record the inputs and the reference's outputs."),
    value("--against", "FILE.npz", "Check MODEL against such a recording."),
    *(DATA, *SAMPLES, groups.OutputOptions, groups.ExportOptions, groups.ModelOptions),
    VERBOSE,
)
def compare(model: str | None, **flags: Any) -> None:
    """Compare outputs across models, runtimes and devices."""
    from modeltool.reports.comparisons import compare_summary

    on_model(modeltool.compare, compare_summary, model, flags, "data", "export", "eval", "gates")


@main.command()
@model_argument
@other_argument
@using(groups.BenchOptions, groups.ModelOptions)
def bench(model: str | None, **flags: Any) -> None:
    """Measure latency, throughput and memory."""
    from modeltool.cli.text.bench import bench_text

    on_model(modeltool.bench, bench_text, model, flags)


@main.command()
@using(value("--device", "DEVICE", "Count it as a fault if this device does not work."))
def doctor(device: str | None, as_json: bool) -> None:
    """Check the installation, and say how to mend it."""
    from modeltool.cli.text.doctor import doctor_text

    execute(lambda: modeltool.doctor(device=device or "cpu"), doctor_text, as_json)


@main.command("data-stats")
@click.argument("data")
@using(*SAMPLES)
def data_stats(data: str, as_json: bool, **flags: Any) -> None:
    """Measure a data set's mean, std and class counts."""
    from modeltool.cli.text.data import data_stats_text

    execute(lambda: modeltool.data_stats(data, **flags), data_stats_text, as_json)


@main.command()
@click.argument("config", required=False, type=click.Path(readable=False))
@using(
    groups.RunOptions,
    option("--end-to-end/--no-end-to-end", default=None, help="As end_to_end under [export]."),
    groups.FloorOptions,
    option("--dry-run", is_flag=True, help="Check the config, show the plan, and do nothing."),
    option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    VERBOSE,
)
def run(config: str | None, no_cache: bool, as_json: bool, **flags: Any) -> None:
    """Run the pipeline and the gates of modeltool.toml."""
    from modeltool.reports.pipeline import run_summary

    execute(lambda: modeltool.run(config, cache=not no_cache, **flags), run_summary, as_json)


@main.command()
@click.argument("model", type=click.Path(readable=False))
@using(
    value("-o --output", "FILE", "Default: modeltool.toml in the current folder."),
    choice("--target", " ".join(TARGETS), f"Where the model will run. Default: {USUAL_TARGET}."),
    option("--force", is_flag=True, help="Replace an existing file."),
    *CALIBRATED,
    groups.ModelOptions,
)
def init(model: str, as_json: bool, **flags: Any) -> None:
    """Write a modeltool.toml for a model."""
    given = {name: flag for name, flag in flags.items() if flag not in (None, ())}
    execute(lambda: modeltool.init(model, **given), lambda done: f"Wrote {done.output}. Next: modeltool run", as_json)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the shell's completion script.

    Load it with: eval "$(modeltool completion bash)"
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(main, {}, "modeltool", "_MODELTOOL_COMPLETE").source())
