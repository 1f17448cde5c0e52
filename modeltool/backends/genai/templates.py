"""Chat templates in a form that onnxruntime-genai renders as transformers does."""

import json
from pathlib import Path

import jinja2

_LEFT_OUT = ("raw_begin", "raw_end", "comment_begin", "comment", "comment_end")


def spell_out_whitespace(file: Path) -> None:
    """transformers drops the indent before a block tag and the line break after it, and the runtime keeps both.

    Where that matters, each run of text becomes an expression that holds just what transformers writes.
    """
    source = file.read_text(encoding="utf-8")
    trimmed, plain = (list(jinja2.Environment(trim_blocks=on, lstrip_blocks=on).lex(source)) for on in (True, False))
    if _texts(trimmed) == _texts(plain):
        return
    parts = []
    for _, kind, text in trimmed:
        if kind == "data":
            parts.append(f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}")
        elif kind not in _LEFT_OUT:
            parts.append(text.strip() if kind.endswith(("_begin", "_end")) else text)
    file.write_text("".join(parts), encoding="utf-8", newline="")


def _texts(tokens: list[tuple[int, str, str]]) -> list[str]:
    return [text for _, kind, text in tokens if kind == "data"]
