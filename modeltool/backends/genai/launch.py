"""The process in which onnxruntime-genai's builder runs, with what it misreads in a config put right.

Only what decides the graph's operators and weights is corrected here. `repair` sets the windows and the rotary tables
afterwards, and `verify.generation.conversion` then holds the result to the original.
"""

import math
import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

_EPSILON_NAMES = ("layer_norm_eps", "norm_eps")
_OLMO_EPSILON = 1e-5  # fixed in its code


def _plain_rotation(config: Any) -> None:
    """Ask for unscaled tables, which `repair` fills. LongRoPE stays, since it needs two pairs of them."""
    rotation = getattr(config, "rope_parameters", None)
    if not rotation:
        return
    if "sliding_attention" in rotation:  # one rotation for each type of layer
        config.rope_local_base_freq = rotation["sliding_attention"]["rope_theta"]
        rotation = rotation["full_attention"]
    if rotation["rope_type"] == "longrope":
        config.rope_parameters = {"type": "longrope"} | rotation
    else:
        kept = {name: rotation[name] for name in ("rope_theta", "partial_rotary_factor") if name in rotation}
        config.rope_parameters = kept | {"rope_type": "default"}


def _correct_config(config: Any) -> None:
    _plain_rotation(config)
    for name in _EPSILON_NAMES:  # the builder reads only rms_norm_eps
        if hasattr(config, name) and not hasattr(config, "rms_norm_eps"):
            config.rms_norm_eps = getattr(config, name)
    if hasattr(config, "no_rope_layers"):  # the builder fails on a layer without rotation, so `repair` switches it off
        config.no_rope_layers = [1] * len(config.no_rope_layers)


def _olmo(model: Any) -> None:
    """OLMo subtracts the mean, and the builder takes it for RMS normalisation."""
    model.layernorm_attrs.update(simple=False, epsilon=_OLMO_EPSILON)


def _gemma(model: Any) -> None:
    """The builder rounds the embedding's scale to two decimals."""
    model.embed_attrs["scale"] = math.sqrt(model.hidden_size)


_CORRECTIONS: dict[str, Callable[[Any], None]] = {
    "olmo": _olmo,
    "gemma": _gemma,
    "gemma2": _gemma,
    "gemma3_text": _gemma,
}


def _convert() -> None:
    from onnxruntime_genai.models import builder

    given = builder.get_args()
    places = (given.model_name, given.input, given.output, given.precision, given.execution_provider, given.cache_dir)
    options = builder.parse_extra_options(*places, given.extra_options)
    config = options["hf_details"]["hf_config"]
    _correct_config(config)
    load_weights = builder.Model.load_weights

    def corrected_weights(model: Any, path: str) -> Any:
        if config.model_type in _CORRECTIONS:
            _CORRECTIONS[config.model_type](model)
        module = load_weights(model, path)
        for parameter in module.parameters():
            if parameter.ndim == 1:  # the builder adds 1 to some normalisations' weights, which 16 bits would round
                parameter.data = parameter.data.float()
        return module

    with patch.object(builder.Model, "load_weights", corrected_weights):
        builder.create_model(*places, **options)


def _in_words(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it looks for {error}, which this model does not have"
    if isinstance(error, AttributeError) and error.name:
        return f"it looks for '{error.name}', which this model does not have"
    return " ".join(str(error).split()).rstrip(".") or "one of its own checks fails"


if __name__ == "__main__":
    try:
        _convert()
    except Exception as error:  # the builder has no exceptions of its own
        print(f"\n{_in_words(error)}", file=sys.stderr)  # the caller shows the last line
        sys.exit(1)
