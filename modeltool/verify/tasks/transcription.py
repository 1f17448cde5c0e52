"""Speech to text: word and character error rates, through jiwer."""

from collections.abc import Mapping, Sequence

import numpy as np

from modeltool.core.errors import InputError, missing_extra
from modeltool.core.spec import InputSpec
from modeltool.load.data import processors
from modeltool.load.data.dataset import Batch
from modeltool.verify.tasks.base import Columns, Context, Records, Scores

SCORE = None


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    frames, texts = context.output(outputs, batch), getattr(context.data.source, "class_names", None)
    if frames.ndim != 3 or texts is None:
        raise InputError("A word error rate needs CTC scores for each frame, and a table of sounds with their `text`.")
    said = transcripts(frames, context.data.spec)
    return Records({"id": batch.ids} | edits([texts[at] for at in batch.targets or ()], said))


def transcripts(frames: np.ndarray, spec: InputSpec) -> list[str]:
    """Decode CTC frames greedily, with the model's own tokenizer."""
    tokenizer = processors.tokenizer(spec)
    if not hasattr(tokenizer, "word_delimiter_token") and "CTC" not in type(tokenizer).__name__:
        raise InputError(f"The model's {type(tokenizer).__name__} does not decode CTC frames. Pass --metric.")
    return list(tokenizer.batch_decode(frames.argmax(-1)))


def edits(references: Sequence[str], hypotheses: Sequence[str]) -> Columns:
    """Each sample's edits and length, in words and in characters. Case and punctuation aside; a dash is a space."""
    try:
        import jiwer
    except ImportError:
        raise missing_extra("The word error rate", "transformers") from None
    steps = [jiwer.ToLowerCase(), jiwer.SubstituteRegexes({r"[-‐-―\s]": " "}), jiwer.RemovePunctuation()]
    plain = jiwer.Compose([*steps, jiwer.RemoveMultipleSpaces(), jiwer.Strip()])
    columns = {"label": np.array(references), "prediction": np.array(hypotheses)}
    for name, align in (("wer", jiwer.process_words), ("cer", jiwer.process_characters)):
        found = [align(plain(reference), plain(said)) for reference, said in zip(references, hypotheses, strict=True)]
        wrong = [counts.substitutions + counts.deletions + counts.insertions for counts in found]
        columns[name] = np.column_stack([wrong, [len(counts.references[0]) for counts in found]])
    return columns


def summarise(records: Records, context: Context) -> Scores:
    totals = {name: records.columns[name].sum(0) for name in ("wer", "cer")}
    return Scores({name: 100 * float(wrong) / max(1, int(length)) for name, (wrong, length) in totals.items()})
