"""The file of `compare --save`: a model's inputs and outputs, to check against on another machine."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modeltool.core.errors import InputError, brief
from modeltool.core.examples import Arrays
from modeltool.core.files import PathLike, existing, explain_impostor, staged
from modeltool.core.limits import MAX_RECORDING_BYTES, check_limit

RECORDING_VERSION = 1
SEEDED = "seeded random values"  # how a recording describes inputs that were invented


@dataclass(frozen=True)
class Recording:
    source: str
    precision: str
    tolerance: float  # for float32
    described: str
    batches: list[tuple[Arrays, Arrays]]  # inputs and outputs


def write_recording(recording: Recording, path: Path) -> None:
    names = [[list(side) for side in batch] for batch in recording.batches]
    arrays = [array for batch in recording.batches for side in batch for array in side.values()]
    check_limit(sum(array.nbytes for array in arrays), MAX_RECORDING_BYTES, "bytes; lower --limit", path)
    header = {"version": RECORDING_VERSION, **vars(recording), "batches": names}
    with staged(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, *arrays, header=np.array(json.dumps(header)))


def read_recording(given: PathLike) -> Recording:
    path = existing(given, "The recording")
    explain_impostor(path)
    try:
        with zipfile.ZipFile(path) as archive:
            check_limit(
                sum(member.file_size for member in archive.infolist()), 2 * MAX_RECORDING_BYTES, "unpacked bytes", path
            )
        with np.load(path, allow_pickle=False) as stored:
            header = json.loads(stored["header"].item())
            if (version := header.pop("version")) != RECORDING_VERSION:
                raise InputError(
                    f"'{path}' has recording version {version}, not {RECORDING_VERSION}. Upgrade modeltool."
                )
            arrays = (stored[f"arr_{at}"] for at in range(len(stored)))
            batches = [tuple({name: next(arrays) for name in side} for side in batch) for batch in header["batches"]]
        return Recording(**header | {"batches": batches})
    except (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"'{path}' is not a recording ({brief(error, 120)}). Write one with compare --save."
        ) from error
