"""The rewrites that run before calibration, in their order."""

from modeltool.onnxfile.graph import tidy
from modeltool.quantization.rewrites import equalise, smoothing, stem, transposed
from modeltool.quantization.rewrites.rewrite import Draft, Rewrite, RewriteRecord, Skipped

REWRITES = (
    Rewrite("exact pixels", stem.find, stem.apply),
    Rewrite("transposed convolution", transposed.find, transposed.apply),
    Rewrite("even channels", equalise.find, equalise.apply),
    Rewrite("smoothing and scaling", smoothing.find, smoothing.apply),
)


def run_rewrite(rewrite: Rewrite, draft: Draft) -> RewriteRecord:
    applied, skipped = 0, []
    for found in rewrite.find(draft):
        if isinstance(found, Skipped):
            skipped.append(found)
        else:
            rewrite.apply(found, draft)
            applied += 1
    tidy(draft.model.ir_model)
    return RewriteRecord(rewrite.name, applied, tuple(skipped))
