"""A CSV file with a row for each run."""

import csv
import io
from pathlib import Path

from modeltool.core.files import keeping_inputs
from modeltool.core.text import csv_cell
from modeltool.load.data.tables import verbatim_rows
from modeltool.reports.run_report import RunReport

HISTORY_VERSION = 1


def with_row(path: Path, report: RunReport, model_digest: str) -> str:
    """The file's text with one more row. Its old rows stay, and so do columns that a user added."""
    quantized, paired = report.quantize, report.eval.baseline if report.eval else None
    row = {
        "version": HISTORY_VERSION,
        "finished": report.finished,
        "passed": str(report.passed).lower(),
        "model": report.output.name,
        "sha256": model_digest,
        "metric": report.metric,
        "accuracy": report.accuracy,
        "drop": paired and paired.drop,
        "fidelity_db": report.fidelity_db,
        "size_bytes": report.size_bytes,
        "latency_ms": report.stages[-1].latency_ms,
        "speedup": quantized and quantized.speed and quantized.speed.ratio,
        "integer_share": quantized and quantized.integer_share,
        "failed_gates": "; ".join(gate.name for gate in report.gates if not gate.passed),
        "cpu": report.cpu,
    }
    with keeping_inputs(apart=True):
        table, delimiter = verbatim_rows(path, list(row)) if path.exists() else ([], ",")
    header, *rows = [cells for _, cells in table] or [[]]
    header += [name for name in row if name not in header]
    cells = [round(value, 4) if isinstance(value, float) else csv_cell(value) for value in map(row.get, header)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows, cells])
    return text.getvalue()
