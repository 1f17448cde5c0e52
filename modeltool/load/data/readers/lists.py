"""Label lists: a table with a column of image or sound paths."""

import re
from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError, some
from modeltool.core.files import note_inputs
from modeltool.load.data.source import (
    LABEL_NAMES,
    TRANSCRIPT_NAMES,
    ReadRequest,
    Source,
    is_image_name,
    is_sample_name,
    is_sound_name,
    listed_file,
    named_labels,
    sample_files,
)
from modeltool.load.data.tables import (
    Row,
    column_cells,
    label_columns,
    labels_in,
    number,
    plain_name,
    rows,
    stated_labels,
    usual_labels,
)

_IGNORED_COLUMNS = ("", "id", "index", "unnamed: 0", "split")
_PATH_NAMES = ("path", "file", "filename", "file_name", "filepath", "image", "image_path", "img", "audio")
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,4}$")


def read_list(path: Path, request: ReadRequest, images: Path | None = None) -> Source:
    table = list(rows(path, request.encoding))
    first = next((at for at, (_, cells) in enumerate(table) if any(map(is_sample_name, cells))), None)
    if first is None:
        raise InputError(f"'{path}' lists no images or sounds. Each line needs a path with its suffix, then a label.")
    column = next(at for at, cell in enumerate(table[first][1]) if is_sample_name(cell))
    typed, body = _header(table[:first], table[first:], column, path), table[first:]
    header = [plain_name(cell) for cell in typed]
    body = [row for row in body if not header or [plain_name(cell) for cell in row[1]] != header]
    for line, cells in body:
        if column >= len(cells) or not is_sample_name(cells[column]):
            raise InputError(f"Line {line} of '{path}' names no sample: '{' '.join(cells)}'. Mend or remove it.")
    body = request.in_split(body, column_cells(body, header.index("split"), path) if "split" in header else [], path)
    paths = _locate([(line, cells[column]) for line, cells in body], path, images)
    others = [at for at in range(max(len(cells) for _, cells in body)) if at != column]
    others = [at for at in others if any(at < len(cells) and cells[at] for _, cells in body)]
    stated = stated_labels(header, request, path)
    chosen = stated or _usual_columns(header, others)
    spoken = [header.index(name) for name in TRANSCRIPT_NAMES if name in header and is_sound_name(paths[0].name)]
    if spoken and not stated and not usual_labels(header):
        chosen = spoken[:1]

    def read(columns: list[int]) -> dict[str, Any]:
        cells = column_cells(body, columns[0], path)
        if len(columns) == 1 and columns[0] in spoken:
            return named_labels(cells)
        if len(columns) == 1 and all(map(is_image_name, cells)):
            masks = _locate([(row[0], cell) for row, cell in zip(body, cells, strict=True)], path, images)
            note_inputs(masks)
            return {"target": lambda at: masks[at].read_bytes()}
        return labels_in(body, columns, path)

    return sample_files(paths, columns=label_columns(typed, body, others, chosen, bool(stated), read))


def _header(above: list[Row], body: list[Row], column: int, path: Path) -> list[str]:
    """Find the column names among the rows above the first sample. A sample among those rows is refused."""
    width = len(body[0][1])
    labels = {cells[-1] for _, cells in body if any(map(is_sample_name, cells))}
    headers = [at for at, (_, cells) in enumerate(above) if len(cells) >= width and _has_usual_names(cells, column)]
    for line, cells in above[headers[-1] + 1 if headers else 0 :]:
        name = cells[column] if column < len(cells) else ""
        has_label = len(cells) == width > 1 and (cells[-1] in labels or number(cells[-1]) is not None)
        is_numbering = [cell for cell in cells if cell] == [str(at) for at in range(sum(map(bool, cells)))]  # pandas
        if headers or _FILE_NAME.search(name) or (has_label and not is_numbering):
            raise InputError(
                f"Line {line} of '{path}' looks like a sample, but '{name}' is no image or sound. Mend or remove it."
            )
    return above[-1][1] if above and len(above[-1][1]) >= width else []


def _has_usual_names(cells: list[str], column: int) -> bool:
    names = [plain_name(cell) for cell in cells]
    has_path_name = names.pop(column) in map(plain_name, _PATH_NAMES)
    has_label_name = any(plain_name(name) in names for name in LABEL_NAMES)
    return has_path_name or (has_label_name and not _FILE_NAME.search(cells[column]))


def _usual_columns(header: list[str], others: list[int]) -> list[int]:
    """The column with a usual name for labels, or else all but those of ids and splits."""
    if header and len(others) > 1:
        return usual_labels(header) or [at for at in others if at >= len(header) or header[at] not in _IGNORED_COLUMNS]
    return [at for at in others if header[at : at + 1] != ["split"]]


def _locate(names: list[tuple[int, str]], listing: Path, images: Path | None) -> list[Path]:
    beside = listing.parent
    bases = [images] if images else []
    bases += [beside, *(beside / name for name in ("images", "data", listing.stem)), Path()]

    base = max(bases, key=lambda base: sum(listed_file(base, name) is not None for _, name in names[:20]))
    found = [listed_file(base, name) for _, name in names]
    if missing := [f"'{name}' (line {line})" for (line, name), p in zip(names, found, strict=True) if p is None]:
        raise InputError(f"'{listing}' names missing files: {some(missing, 3)}. Paths start at the list's folder.")
    return [path for path in found if path]
