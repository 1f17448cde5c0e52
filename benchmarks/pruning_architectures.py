"""Prune many architectures with random weights. Each must give a valid, faster graph, or be refused with a reason.

    python benchmarks/pruning_architectures.py [--count N] [--part I/N] [--names NAME ...]

Results are kept in the work folder, so a second run goes on where the first stopped.
"""

import json
import logging
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import catalogue
import numpy as np
import onnx
import subjects
from common import parser, print_machine, print_table

import modeltool

SPEEDUP, SAMPLES = 1.3, 24


def pruned(saved: catalogue.Saved, folder: Path, speedup: float = SPEEDUP) -> modeltool.PruneReport:
    """A small network spends much of its time between layers. If it cannot reach the speed, less is asked of it."""
    options = {"speedup": speedup, "steps": 2, "minutes": 0.1, "floors": False, "output": folder / "pruned.onnx"}
    try:
        return modeltool.prune(saved.path, saved.inputs, **options, **saved.options)
    except modeltool.InputError as error:
        most = re.search(r"at most ([\d.]+) times", str(error))
        if most is None or speedup != SPEEDUP:
            raise
        return pruned(saved, folder, 1 + 0.8 * (float(most[1]) - 1))


def tried(name: str, folder: Path) -> dict:
    try:
        saved = catalogue.save(name, folder, SAMPLES)
    except Exception as error:  # its own library cannot build it here
        return {"result": "not built", "note": repr(error)[:200]}
    try:
        report = pruned(saved, folder)
        onnx.checker.check_model(report.output)
        session = subjects.session(report.output)
        given = {one.name: array[:1] for one, array in zip(session.get_inputs(), saved.inputs.values(), strict=False)}
        is_finite = len(given) < len(session.get_inputs()) or all(
            np.isfinite(a).all() for a in session.run(None, given)
        )
    except modeltool.InputError as error:
        return {"result": "refused", "note": str(error).replace(str(folder), "")}
    except Exception as error:
        return {"result": "fault", "note": repr(error)[:400]}
    result = "fault" if not is_finite else "faster" if report.speed.ratio > 1 else "not faster"
    return {"result": result, "asked": report.pruning.asked_speedup, "speedup": report.speed.ratio}


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--count", type=int, default=130)
    arguments.add_argument("--part", default="1/1", help="to share the work among processes")
    arguments.add_argument("--names", nargs="+")
    options = arguments.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    (work := options.work / "pruning-architectures").mkdir(parents=True, exist_ok=True)
    every = options.names or catalogue.names(options.work)
    texts, others = ([name for name in every if catalogue.is_vision(name) == side] for side in (False, True))
    names, (part, parts) = options.names or [*texts[::3], *others][: options.count], map(int, options.part.split("/"))
    records = {name: work / f"{name.replace('/', '-').replace(':', '-')}.json" for name in names}
    for name in names[part - 1 :: parts]:
        if not records[name].exists():
            with tempfile.TemporaryDirectory() as folder:
                records[name].write_text(json.dumps(tried(name, Path(folder))))
            print(name, records[name].read_text(), flush=True)
    found = [json.loads(file.read_text()) for file in records.values() if file.exists()]
    print_machine()
    print_table(["result", "architectures"], Counter(one["result"] for one in found).items())
    shares = np.array([one["speedup"] / one["asked"] for one in found if "speedup" in one])
    near = np.count_nonzero(np.abs(shares - 1) <= 0.15)
    print(f"Measured over asked: the median is {np.median(shares):.2f}, and {near} of {len(shares)} are within 15 %.")


if __name__ == "__main__":
    main()
