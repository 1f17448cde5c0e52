"""A CSV file with a row for each run."""

import csv
import io
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.text import csv_cell
from modeltool.data.text import open_text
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
    (header, *rows), delimiter = _read(path)
    header += [name for name in row if name not in header]
    cells = [round(value, 4) if isinstance(value, float) else csv_cell(value) for value in map(row.get, header)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows, cells])
    return text.getvalue()


def _read(path: Path) -> tuple[list[list[str]], str]:
    """A spreadsheet may have saved it with another delimiter or encoding."""
    if not path.exists():
        return [[]], ","
    with open_text(path) as file:
        text = file.read()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    try:
        return [cells for cells in csv.reader(io.StringIO(text), delimiter=delimiter) if cells] or [[]], delimiter
    except csv.Error as error:
        raise InputError(f"'{path}' cannot be read as a table: {error}. Mend it, or move it away.") from error
