"""What a model's outputs mean. It travels with the model, as the input spec does."""

from dataclasses import dataclass
from typing import Literal

from modeltool.core.provenance import Source


@dataclass(frozen=True)
class OutputSpec:
    """The meaning of one output, or of several that are read together, such as boxes and their scores."""

    kind: str  # such as "class scores" or "detections"
    decoder: str  # a name as for --decode; of the user's own function only a label, since a file never chooses code
    outputs: tuple[str, ...]
    evidence: str
    is_certain: bool = True  # the evidence is clear enough to judge by the decisions; `source` says what else it is for
    scores: Literal["logits", "probabilities"] | None = None
    axis: int = -1  # along which the classes, or a detection's numbers, lie; 0 is the batch
    classes: int | None = None
    background: int | None = None  # the class that stands for nothing, such as CTC's blank
    threshold: float | None = None  # the probability from which a label or a box counts
    boxes: Literal["corners", "centres", "anchors"] | None = None  # anchors: offsets from places that are not known
    columns: tuple[int, ...] = ()  # where a list's rows have x1, y1, x2, y2, the score and any class
    source: Source = Source.GUESSED

    def __str__(self) -> str:
        layout = f" as {self.decoder}" if self.boxes else ""
        kind = self.kind if self.is_certain else f"probably {self.kind}"
        return f"{', '.join(self.outputs)}: {kind}{layout} ({self.evidence})"
