"""The files of a Hub folder beside its graphs, under the names and in the forms that Transformers.js reads."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from modeltool.core.errors import InputError
from modeltool.core.model import Model
from modeltool.core.spec import InputSpec
from modeltool.load.checkpoint.hub import read_config
from modeltool.load.data import processors

if TYPE_CHECKING:
    from transformers import Wav2Vec2CTCTokenizer

CONFIG = "config.json"
_TOKENIZER, _TOKENIZER_CONFIG, _PREPROCESSOR = "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"
_FOR_JS, _EXTERNAL_DATA = "transformers.js_config", "use_external_data_format"
# Only what the readers use is copied: a training folder also holds logs and paths, which must not ship.
_COPIED = (CONFIG, "*processor_config.json", "tokenizer.*", _TOKENIZER_CONFIG, "special_tokens_map.json",
           "added_tokens.json", "vocab.*", "merges.txt", "*.model", "modules.json", "sentence_*_config.json",
           "config_sentence_transformers.json")  # fmt: skip


def require_readable_tokenizer(inputs: InputSpec) -> None:
    if not processors.tokenizer(inputs).is_fast:
        raise InputError(
            f"This model's tokenizer is written in Python, so it has no {_TOKENIZER} for Transformers.js to read. "
            "Leave out --format hub."
        )


def write_settings(original: Model, folder: Path, with_data: Sequence[str]) -> None:
    """Copy the original's settings, and add what Transformers.js lacks. `with_data` are graphs with a data file."""
    source, inputs = original.path, original.inputs
    assert source is not None
    for file in _settings_files(source):
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    _announce_data_files(folder, with_data)
    _write_preprocessor(folder)
    if (folder / _TOKENIZER).exists() and (folder / _TOKENIZER_CONFIG).exists():
        return
    if inputs.takes_tokens:
        processors.tokenizer(inputs).save_pretrained(folder)
    elif _spells_letters(folder):
        tokenizer = processors.tokenizer(inputs)
        tokenizer.save_pretrained(folder)
        _write_letters(tokenizer, folder / _TOKENIZER)


def _settings_files(source: Path) -> list[Path]:
    """The config, the processor's files, and the modules that follow a sentence-transformers encoder."""
    found = [file for pattern in _COPIED for file in source.glob(pattern)]
    listing = source / "modules.json"
    for module in json.loads(listing.read_bytes())[1:] if listing.exists() else []:
        name = module["path"]
        if name == Path(name).name and name not in ("", ".."):
            found += (source / name).glob("*")
    return sorted({file for file in found if file.is_file()})


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _announce_data_files(folder: Path, with_data: Sequence[str]) -> None:
    """Transformers.js fetches only the data files that the config counts. The original's count is of other graphs."""
    config = read_config(folder)
    for_js = config.get(_FOR_JS, {})
    if with_data or _EXTERNAL_DATA in for_js:
        _write_json(folder / CONFIG, config | {_FOR_JS: for_js | {_EXTERNAL_DATA: dict.fromkeys(with_data, 1)}})


def _write_preprocessor(folder: Path) -> None:
    """transformers 5 nests a processor's settings in processor_config.json, where Transformers.js does not look."""
    outer = read_config(folder, "processor_config.json")
    nested = outer.get("feature_extractor") or outer.get("image_processor")
    if nested:
        named = {"processor_class": outer["processor_class"]} if "processor_class" in outer else {}
        _write_json(folder / _PREPROCESSOR, nested | named)


def _spells_letters(folder: Path) -> bool:
    names = read_config(folder).get("architectures") or ()
    return any(name.endswith("ForCTC") for name in names) and (folder / "vocab.json").exists()


def _write_letters(tokenizer: "Wav2Vec2CTCTokenizer", file: Path) -> None:
    """A CTC tokenizer is written in Python and saves only its vocabulary, so restate it with the tokenizers library."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    gap = tokenizer.word_delimiter_token or "|"
    restated = Tokenizer(models.WordLevel(tokenizer.get_vocab(), unk_token=tokenizer.unk_token))
    restated.normalizer = normalizers.Replace(" ", gap)
    restated.pre_tokenizer = pre_tokenizers.Split(Regex(""), "isolated")
    restated.decoder = decoders.CTC(tokenizer.pad_token, gap)
    restated.save(str(file))
