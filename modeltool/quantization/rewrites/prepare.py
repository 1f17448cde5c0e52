"""The rewrites that run before calibration, in their order."""

from modeltool.load.onnxfile.graph import tidy
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.plan import ONE_TOKEN, UNITS_OF_A_TABLE
from modeltool.quantization.qdq.placement import has_int8_kernels, respells
from modeltool.quantization.rewrites import (
    affine,
    blocks,
    equalization,
    gates,
    groups,
    heads,
    islands,
    moves,
    padding,
    shuffles,
    slopes,
    small_values,
    smoothing,
    softmax,
    stem,
    transposed,
    units,
)
from modeltool.quantization.rewrites.npu import lines, pixels, shares
from modeltool.quantization.rewrites.rewrite import Draft, Rewrite, RewriteRecord, Skipped
from modeltool.quantization.rewrites.transformer import attention, exported, masks, rows


def _has_only_integers(options: QuantizeOptions) -> bool:
    return options.deployment.has_only_integers


def _has_floats(options: QuantizeOptions) -> bool:
    return not options.deployment.has_only_integers


def _respells_beside_floats(options: QuantizeOptions) -> bool:
    return respells(options) and _has_floats(options)


# These are exact, and make a float graph faster too.
OF_ANY_TRANSFORMER = (
    Rewrite("flattened Softmax", softmax.find_flattened, softmax.apply_flattened),
    Rewrite("idle masks", softmax.find_idle, softmax.apply_idle),
    Rewrite("turned keys", exported.find_keys, exported.apply_keys, has_int8_kernels),
    Rewrite("fused GELU", exported.find_gelu, exported.apply_gelu, has_int8_kernels),
    Rewrite(ONE_TOKEN, rows.find, rows.apply, has_int8_kernels),
)
SHORT_SOFTMAX = Rewrite("short Softmax", softmax.find_short, softmax.apply_short, has_int8_kernels, is_tunable=True)
REWRITES = (
    Rewrite("small values", small_values.find, small_values.apply, _has_floats),
    Rewrite("transposed convolution", transposed.find, transposed.apply),
    Rewrite("hard gates", gates.find_hard, gates.apply_hard),
    Rewrite("constant Mul and Add", affine.find, affine.apply),
    Rewrite("PReLU", gates.find_prelu, gates.apply_prelu, respells),
    Rewrite("channel shuffles", shuffles.find, shuffles.apply, shuffles.suits, is_tunable=True),
    Rewrite("growing Concats", moves.find_growing, moves.apply_growing, has_int8_kernels),
    Rewrite("float islands", islands.find, islands.apply, has_int8_kernels, is_tunable=True),
    Rewrite("padded channels", padding.find, padding.apply, has_int8_kernels, is_tunable=True),
    Rewrite("merged groups", groups.find, groups.apply, has_int8_kernels, is_tunable=True),
    Rewrite("pixels as the input", pixels.find, pixels.apply, _has_only_integers),
    Rewrite("exact pixels", stem.find, stem.apply, stem.suits),
    Rewrite("blocks of pixels", blocks.find, blocks.apply, has_int8_kernels, is_tunable=True),
    Rewrite("cross-layer equalization", equalization.find, equalization.apply),
    Rewrite("hard gates without a slope", slopes.find, slopes.apply, has_int8_kernels),
    Rewrite("shift into padding", affine.find_shifts, affine.apply_shift, has_int8_kernels),
    Rewrite("integer classifier", heads.find_classifier, heads.apply_classifier, _respells_beside_floats),
    Rewrite("pointwise head", heads.find_pointwise, heads.apply_pointwise, _respells_beside_floats, is_tunable=True),
    SHORT_SOFTMAX,
    *OF_ANY_TRANSFORMER,
    Rewrite("merged moves", moves.find_chains, moves.apply_chain, has_int8_kernels, is_tunable=True),
    Rewrite("upsampling by copies", moves.find_upsampling, moves.apply_upsampling, has_int8_kernels, is_tunable=True),
    Rewrite("square masks", masks.find, masks.apply, has_int8_kernels, is_tunable=True),
    Rewrite(UNITS_OF_A_TABLE, units.find, units.apply, _has_floats),
    Rewrite("smoothing and scaling", smoothing.find, smoothing.apply, _has_floats),
    Rewrite("attention biases", attention.find_biases, attention.apply_biases, has_int8_kernels),
    Rewrite("lines and rectifiers", lines.find, lines.apply, _has_only_integers),
    Rewrite("boxes as shares", shares.find, shares.apply, _has_only_integers),
)
_FORMER_NAMES = {"even channels": "cross-layer equalization"}  # as stored plans have them


def run_rewrites(draft: Draft) -> tuple[RewriteRecord, ...]:
    """Run all that suit the target and that the plan does not leave out. Those with no candidate get no record."""
    suited = [rewrite for rewrite in REWRITES if rewrite.suits(draft.options)]
    left_out = [_FORMER_NAMES.get(name, name) for name in draft.plan.tuning.without] if draft.plan.tuning else []
    records = [run_rewrite(rewrite, draft) for rewrite in suited if rewrite.name not in left_out]
    return tuple(record for record in records if record.applied or record.skipped)


def run_rewrite(rewrite: Rewrite, draft: Draft) -> RewriteRecord:
    applied, skipped = 0, []
    for found in rewrite.find(draft):
        if isinstance(found, Skipped):
            skipped.append(found)
        else:
            rewrite.apply(found, draft)
            applied += 1
    if applied:
        tidy(draft.model.ir_model)
    return RewriteRecord(rewrite.name, applied, tuple(skipped))
