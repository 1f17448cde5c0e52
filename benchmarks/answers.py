"""Drawn models, data and commands: does the published file, with its description, answer as the original does?

Each outcome is added to a file, so a run that was stopped goes on where it ended.
"""

import argparse
import contextlib
import itertools
import json
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from common import ROOT, print_table

sys.path += [str(ROOT / "tests"), str(ROOT / "tests/processing")]

import drawn
import drawn_detectors
import drawn_texts

_OUTCOMES = (*drawn.OUTCOMES, "wrong")
_FAMILIES = {"pictures": drawn, "detectors": drawn_detectors, "texts": drawn_texts}
_TURNS = ["pictures"] * 7 + ["detectors"] * 2 + ["texts"]


def run(seed: int) -> dict[str, object]:
    name = _TURNS[seed % len(_TURNS)]
    case = _FAMILIES[name].draw(seed)
    row = {"seed": seed, "family": name, "is_all_stated": case.is_all_stated}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            return row | {"outcome": _FAMILIES[name].outcome(case)}
        except Exception:  # a crash is as much a fault as a wrong answer
            print(case, traceback.format_exc(limit=-1), sep="\n", file=sys.stderr)
            return row | {"outcome": "wrong"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file of outcomes, one a line")
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after so long")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    results, end = arguments.results.resolve(), time.monotonic() + 60 * arguments.minutes
    rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
    for seed in range(arguments.first_seed + len(rows), arguments.first_seed + arguments.draws):
        if time.monotonic() > end:
            break
        rows.append(run(seed))
        with results.open("a") as file:
            print(json.dumps(rows[-1]), file=file)
    table = []
    for name, is_all_stated in itertools.product(_FAMILIES, (True, False)):
        alike = (row for row in rows if (row["family"], row["is_all_stated"]) == (name, is_all_stated))
        if counts := Counter(row["outcome"] for row in alike):
            stated = "both" if is_all_stated else "one or neither"
            table.append([name, stated, counts.total(), *(counts[outcome] for outcome in _OUTCOMES)])
    print_table(["models", "task and preparation stated", "draws", *_OUTCOMES], table)
    sys.exit(any(row["outcome"] == "wrong" for row in rows))


if __name__ == "__main__":
    main()
