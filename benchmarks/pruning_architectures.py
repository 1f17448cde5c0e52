"""Prune many architectures with random weights. Each must give a valid, faster graph, or be refused with a reason.

    python benchmarks/pruning_architectures.py [--count N] [--part I/N] [--names NAME ...]

Results are kept in the work folder, so a second run goes on where the first stopped.
"""

import json
import logging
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


def tried(name: str, folder: Path) -> dict:
    try:
        saved = catalogue.save(name, folder, SAMPLES)
    except Exception as error:  # its own library cannot build it here
        return {"result": "not built", "note": repr(error)[:200]}
    options = {"speedup": SPEEDUP, "steps": 2, "minutes": 0.1, "floors": False, "output": folder / "pruned.onnx"}
    try:
        report = modeltool.prune(saved.path, saved.inputs, **options, **saved.options)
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
    return {"result": result, "speedup": report.speed.ratio, "note": f"{report.fidelity_db:.0f} dB"}


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--count", type=int, default=130)
    arguments.add_argument("--part", default="1/1", help="to share the work among processes")
    arguments.add_argument("--names", nargs="+")
    options = arguments.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    (work := options.work / "pruning-architectures").mkdir(parents=True, exist_ok=True)
    every = catalogue.names(options.work)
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
    speeds = np.array([one["speedup"] for one in found if "speedup" in one])
    near = np.count_nonzero(np.abs(speeds / SPEEDUP - 1) <= 0.15)
    print(f"Asked {SPEEDUP}: the median is {np.median(speeds):.2f}, and {near} of {len(speeds)} are within 15 %.")


if __name__ == "__main__":
    main()
