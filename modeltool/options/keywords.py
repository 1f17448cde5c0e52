"""Which groups of options each public function takes as keywords.

Editors and type checkers read keywords.pyi, which scripts/generate.py writes from these.
"""

from dataclasses import fields
from typing import Any, TypedDict

from modeltool.options.settings import GROUPS


def _keywords(*groups: str, but: str = "") -> Any:
    """A TypedDict of the groups' options, without the one that the function names itself."""
    types = {declared.name: declared.type for group in groups for declared in fields(GROUPS[group])}
    keywords = TypedDict("Keywords", {name: kind for name, kind in types.items() if name != but}, total=False)
    keywords.groups = groups
    return keywords


_QUANTIZE = ("model", "data", "score", "filter", "export", "quantize", "verdict", "gating")

ModelKeywords = _keywords("model")
LoadKeywords = _keywords("model", but="arch")
DataKeywords = _keywords("data")
FilterKeywords = _keywords("filter")
ModelAndDataKeywords = _keywords("model", "data")
ParamsKeywords = _keywords("model", "filter")
AbsorbKeywords = _keywords("model", "data", "filter", "gating")
DequantizeKeywords = _keywords("model", "data", "verdict", "gating")
EvaluateKeywords = _keywords("model", "data", "score", "gating")
ExportKeywords = _keywords("model", "data", "score", "export", "gating")
PredictKeywords = _keywords("model", "data", "score")
RecalibrateKeywords = _keywords("model", "data", "score", "filter", "recalibrate", "verdict", "gating")
QuantizeKeywords = _keywords(*_QUANTIZE, but="format")
FinetuneKeywords = _keywords(*_QUANTIZE, "finetune", but="format")
PruneKeywords = _keywords("model", "data", "score", "export", "prune", "verdict", "gating")
CompareKeywords = _keywords("model", "data", "score", "export", "compare", "gating")
RunKeywords = _keywords("run", "verdict")
BenchKeywords = _keywords("model", "bench")
