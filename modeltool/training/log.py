"""The log of a training run, as CSV."""

import csv
import io
from dataclasses import astuple, fields

from modeltool.training.loop import LogRow, Training

LOG_VERSION = 1


def log_csv(training: Training) -> str:
    header, text = ["version", *(field.name for field in fields(LogRow))], io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *((LOG_VERSION, *astuple(row)) for row in training.log)])
    return text.getvalue()
