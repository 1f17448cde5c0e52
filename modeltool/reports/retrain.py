"""The tables of a retrain, for the terminal, Markdown and HTML."""

from dataclasses import dataclass

from modeltool.verify.retrain import Retrain


@dataclass(frozen=True)
class Table:
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[object, ...]]


def _signed(value: float | None) -> str | None:
    return None if value is None else f"{value:+.2f}"


def retrain_tables(retrain: Retrain | None, most: int) -> list[Table]:
    """Old and new in float and as shipped, then `most` classes and as many samples."""
    if retrain is None:
        return []
    change = retrain.new_shipped - retrain.old_shipped
    pairs = (retrain.old_float, retrain.old_shipped), (retrain.new_float, retrain.new_shipped)
    costs = [None if floating is None else shipped - floating for floating, shipped in pairs]
    overview: list[tuple[object, ...]] = [
        ("float (the change is training's)", retrain.old_float, retrain.new_float, _signed(retrain.by_training)),
        ("quantization adds", *map(_signed, (*costs, retrain.by_quantization))),
        ("as shipped", retrain.old_shipped, retrain.new_shipped, _signed(change)),
    ]
    classes: list[tuple[object, ...]] = [
        (
            *(row.name, row.samples, row.before, row.after),
            "new" if row.before is None else _signed(-row.drop),
            row.interval and "{:+.1f} to {:+.1f}".format(*row.interval),
        )
        for row in retrain.classes[:most]
    ]
    lost: list[tuple[object, ...]] = [(case.sample, case.label, case.prediction) for case in retrain.went_wrong[:most]]
    count = sum(row.lost or 0 for row in retrain.classes)
    tables = [
        Table(
            f"{retrain.metric} on {retrain.samples:,} samples, against {retrain.baseline}",
            ("model", "old", "new", "change"),
            overview,
        ),
        Table(
            f"{len(classes)} of {len(retrain.classes)} classes, the largest drop first",
            ("class", "samples", "old", "new", "change", "95 % interval"),
            classes,
        ),
        Table(
            f"{len(lost)} of {count} samples that went from right to wrong", ("sample", "label", "now taken for"), lost
        ),
    ]
    return [table for table in tables if table.rows]
