"""LSTM, GRU and RNN, unrolled over the fixed length. XNNPACK has no recurrent operator."""

import numpy as np

from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.rules.layers import dense
from modeltool.backends.litert.rules.moves import joined, sliced
from modeltool.backends.litert.views import View, constant_view, elementwise

_MOST_STEPS = 1024


def _gates(x: View, count: int) -> list[View]:
    width = x.shape[2] // count
    return [sliced(x, 2, gate * width, width) for gate in range(count)]


def _step(call: Call, x: View, state: list[View], weights: np.ndarray, bias: np.ndarray) -> list[View]:
    """The next state. `x` is the input's share of the gates, and `weights` and `bias` are the hidden state's."""
    hidden = state[0]
    recalled = dense(hidden, weights) + bias
    if call.node.op_type == "RNN":
        return [elementwise("TANH", x + recalled)]
    if call.node.op_type == "LSTM":
        *gates, fresh = _gates(x + recalled, 4)
        enter, leave, keep = (elementwise("LOGISTIC", gate) for gate in gates)
        cell = keep * state[1] + enter * elementwise("TANH", fresh)
        return [leave * elementwise("TANH", cell), cell]
    given, own = _gates(x, 3), _gates(recalled, 3)
    update, reset = (elementwise("LOGISTIC", given[gate] + own[gate]) for gate in (0, 1))
    last = slice(-hidden.shape[2], None)
    is_late = call.attribute("linear_before_reset")
    fresh = elementwise(
        "TANH", given[2] + (reset * own[2] if is_late else dense(reset * hidden, weights[last]) + bias[last])
    )
    return [fresh + update * (hidden - fresh)]


def _recurrent(call: Call) -> list[View]:
    (steps, batch, _), weights, recurrence = call.x.shape, call.constant(1), call.constant(2)
    special = [name for name in ("activation_alpha", "clip", "layout", "input_forget") if call.attribute(name)]
    usual = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}[call.node.op_type]
    has_own_gates = list(call.attribute("activations", usual)) not in (usual, usual * 2)
    if special or has_own_gates or call.view(7) or np.any(call.constant(4, steps) != steps):
        raise NoLiteRtForm("it has activations of its own, clipping, peepholes, the batch first or uneven lengths")
    if steps > _MOST_STEPS:
        raise NoLiteRtForm(f"it runs over {steps} steps, and at most {_MOST_STEPS} are unrolled")
    biases = call.constant(3, np.zeros((len(weights), 2 * weights.shape[1])))
    zeros, results = constant_view(np.zeros((len(weights), batch, recurrence.shape[2]), np.float32)), []
    for side, (input_bias, bias) in enumerate(biases.reshape(len(weights), 2, -1)):
        firsts = [call.view(5 + part) or zeros for part in range(1 + (call.node.op_type == "LSTM"))]
        state, shares = [sliced(first, 0, side, 1) for first in firsts], dense(call.x, weights[side]) + input_bias
        hidden = {}
        for time in range(steps)[:: -1 if side or call.attribute("direction") == "reverse" else 1]:
            state = _step(call, sliced(shares, 0, time, 1), state, recurrence[side], bias)
            hidden[time] = state[0]
        results.append([joined([hidden[time] for time in range(steps)], 0).unflattened(0, (steps, 1)), *state])
    return [joined(sides, int(part == 0)) for part, sides in enumerate(zip(*results, strict=True))]


RULES: dict[str, Rule] = dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent)
