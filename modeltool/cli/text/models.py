"""Text for the reports that describe a model: inspect and params."""

from modeltool.api.inspect import InspectReport
from modeltool.api.params import ParamsReport
from modeltool.core.errors import some
from modeltool.core.spec import shape_text
from modeltool.core.text import markdown_cell
from modeltool.reports.tables import blocks, facts, size, table

_BRIEF = ("name", "module_type", "shape", "dtype", "count", "min", "max", "mean", "std", "l2", "sparsity")
_FULL = ("name", "kind", "module_type", "shape", "dtype", "count", "bytes", "min", "max", "mean", "std", "l1", "l2",
         "sparsity", "kernel_sparsity", "filter_sparsity", "channel_sparsity", "tied_to")  # fmt: skip
_CHANGE = ("max_error", "relative_error", "fidelity_db")


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ×{count}" for name, count in counts.items())


def inspect_text(report: InspectReport) -> str:
    manifest, graph = report.manifest, report.onnx or report.tflite
    names = [
        architecture.name + "".join(f" {k}={v}" for k, v in architecture.args.items() if isinstance(v, int))
        for architecture in report.architectures
    ]
    architecture = f"{' or '.join(names)} (from {report.evidence})" if names else None
    if not names and graph is None:
        near = f"; nearest: {some(report.nearest)}" if report.nearest else ""
        architecture = f"unknown{near}. Pass --arch file.py:Factory"
    lines = facts(
        ("file", report.source),
        ("format", report.format),
        ("size", report.size_bytes and size(report.size_bytes)),
        ("weights under", report.key),
        ("--key choices", some(report.candidate_keys, 12) if len(report.candidate_keys) > 1 else None),
        ("prefix", report.prefix),
        ("tensors", f"{report.tensors:,} ({_counts(report.dtypes)})"),
        ("parameters", report.parameters),
        ("epoch", report.epoch),
        *report.scores.items(),
        ("architecture", architecture),
        ("inputs", some(graph.inputs if graph else manifest.inputs.tensors if manifest else ())),
        ("outputs", graph and some(graph.outputs)),
        ("opset", graph and graph.opset),
        ("producer", graph and graph.producer),
        ("operators", graph and _counts(graph.operators)),
        ("quantized", graph and f"{graph.quantized_layers} of {graph.layers} layers have integer weights"),
        ("XNNPACK", report.delegation),
        ("preprocessing", manifest and manifest.inputs.preprocess),
        ("steps", manifest and " → ".join(step.name for step in manifest.steps)),
        ("health", f"{len(report.health)} finding(s)" if report.health else "no findings"),
    )
    return blocks(lines, table(("tensor", "problem", "count"), ((f.name, f.problem, f.count) for f in report.health)))


def params_text(report: ParamsReport, style: str = "table", wide: bool = False) -> str:
    main = _main_table(report, style, wide or style == "csv")
    if style == "csv":
        return main
    totals = [
        ("parameters", f"{report.parameters:,} ({size(report.parameter_bytes)})"),
        ("buffers", f"{report.buffers:,} ({size(report.buffer_bytes)})"),
        ("MACs", report.macs and f"{report.macs:,} for {report.input}"),
        ("activations", report.activation_bytes and size(report.activation_bytes)),
        *((name.replace("_", " "), some(names)) for name, names in (vars(report.diff) if report.diff else {}).items()),
    ]
    if style == "markdown":
        return blocks(main, "\n".join(f"- {name}: {markdown_cell(str(value))}" for name, value in totals if value))
    return blocks(main, facts(*totals))


def _main_table(report: ParamsReport, style: str, wide: bool) -> str:
    if report.batch_norms is not None:
        parts = ("mean", "variance", "scale", "shift")
        headers = ["layer", "channels", *(f"{part} {end}" for part in parts for end in ("min", "avg", "max"))]
        spans = ([v for part in parts for v in getattr(row, part) or [None] * 3] for row in report.batch_norms)
        return table(headers, ([r.name, r.channels, *s] for r, s in zip(report.batch_norms, spans, strict=True)), style)
    if report.modules is not None:
        indent = "· " if style == "table" else ""
        rows = (
            (indent * (m.depth - 1) + m.name, m.module_type, m.parameters, m.macs, m.activation_bytes)
            for m in report.modules
        )
        return table(("module", "type", "parameters", "MACs", "activation bytes"), rows, style)
    columns = list(_FULL if wide else _BRIEF[:5] if report.diff else _BRIEF)
    columns += _CHANGE if report.diff else ()
    columns += ["channel_norms"] if any(row.channel_norms for row in report.tensors) else []
    records = []
    for row in report.tensors:
        cells = vars(row) | (vars(row.change) if row.change else {}) | {"shape": shape_text(row.shape)}
        cells["channel_norms"] = " ".join(f"{norm:.4g}" for norm in row.channel_norms or ())
        cells["name"] += " (buffer)" if row.kind == "buffer" and not wide else ""
        records.append([cells.get(column) for column in columns])
    return table(columns if style == "csv" else [name.replace("_", " ") for name in columns], records, style)
