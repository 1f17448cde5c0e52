"""For each ONNX operator, a function from a random generator to a node: its operands, attributes and output count.

A plain array is a constant, and `Data` is computed from an input of the graph.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Data:
    array: np.ndarray


@dataclass
class Case:
    operands: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1


def floats(random, *shape):
    return np.asarray(random.standard_normal(shape), np.float32)


def ints(*values):
    return np.array(values, np.int64)


def sizes(random, rank=None, least=1):
    return random.integers(least, 7, rank or random.integers(1, 6)).tolist()


def data(random, rank=None, least=1):
    return Data(3 * floats(random, *sizes(random, rank, least)))


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def axis_of(random, x):
    return int(random.integers(-x.array.ndim, x.array.ndim))


def partner(random, x):
    """An array that broadcasts against `x`."""
    shape = [pick(random, 1, size) for size in x.array.shape[random.integers(x.array.ndim + 1) :]]
    return floats(random, *shape)


def unary(change=np.asarray, **choices):
    return lambda r: Case([Data(change(data(r).array))], {name: pick(r, *some) for name, some in choices.items()})


def binary(change=np.asarray, count=2):
    def case(r):
        x = data(r)
        others = [pick(r, Data, np.asarray)(np.asarray(change(partner(r, x)))) for _ in range(count - 1)]
        return Case([Data(change(x.array)), *others][:: pick(r, 1, -1)])

    return case


def positive(array):
    return np.abs(array) + np.float32(0.5)


def whole(array):
    return (4 * np.abs(array)).astype(np.int64) + 1


def window(r, rank, dilates=True):
    kernel = r.integers(1, 5, rank)
    found = {"kernel_shape": kernel.tolist(), "strides": r.integers(1, 4, rank).tolist()}
    if r.random() < 0.25:
        found["strides"] = np.minimum(found["strides"], kernel).tolist()
        return found | {"auto_pad": pick(r, "SAME_UPPER", "SAME_LOWER", "VALID")}
    pads = pick(r, np.tile(kernel // 2, 2), r.integers(0, np.tile(kernel, 2)))
    return found | {"pads": pads.tolist()} | ({"dilations": r.integers(1, 3, rank).tolist()} if dilates else {})


def maps(r, channels, rank):
    return Data(floats(r, pick(r, 1, 2), channels, *r.integers(8, 13, rank)))


def conv(r, is_transposed=False):
    rank, groups, inputs, outputs = pick(r, 1, 2, 2), pick(r, 1, 1, 3), pick(r, 1, 2), pick(r, 1, 4)
    rank = 3 if groups == 1 and not is_transposed and r.random() < 0.4 else rank
    attributes = window(r, rank) | {"group": groups}
    shape = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    if is_transposed and "pads" in attributes:
        attributes["output_padding"] = r.integers(0, attributes["strides"]).tolist()
    bias = pick(r, [], [floats(r, groups * outputs)])
    return Case([maps(r, groups * inputs, rank), floats(r, *shape, *attributes["kernel_shape"]), *bias], attributes)


def pool(r, **more):
    rank = pick(r, 1, 2, 2, 3)
    attributes = window(r, rank, dilates=False)
    return Case([maps(r, 3, rank)], attributes | more | ({"ceil_mode": pick(r, 0, 1)} if "pads" in attributes else {}))


def clip(r):
    ends = [np.float32(end) for end in pick(r, (0, 6), (-1, 1), (0, 1), (-2,), (0,))]
    return Case([data(r), *(pick(r, end, end, Data(np.array(end))) for end in ends)])


def resize(r):
    x, mode = maps(r, 3, pick(r, 1, 2, 2, 2)), pick(r, "nearest", "linear", "linear", "cubic")
    mode = "linear" if mode == "cubic" and x.array.ndim == 3 else mode
    scales = np.array([1, 1, *r.choice([0.5, 1, 1.3, 2, 2, 3], x.array.ndim - 2)], np.float32)
    target = pick(r, [scales], [None, (scales * x.array.shape).astype(np.int64)])
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": pick(r, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
        "nearest_mode": pick(r, "floor", "round_prefer_floor"),
    }
    return Case([x, None, *target], attributes)


def grid_sample(r):
    x = Data(floats(r, *sizes(r, 4)))
    grid = floats(r, len(x.array), *sizes(r, 2), 2)
    attributes = {"mode": pick(r, "linear", "linear", "nearest"), "padding_mode": pick(r, "zeros", "border")}
    return Case([x, pick(r, Data, Data, np.asarray)(grid)], attributes | {"align_corners": pick(r, 0, 1)})


def col2im(r):
    block, strides, dilations, counts = r.integers(1, 4, (4, 2))
    strides, dilations = pick(r, (strides, dilations), (block, block * 0 + 1))
    reach = (counts - 1) * strides + (block - 1) * dilations + 1
    pads = r.integers(0, 2, (2, 2)) * (reach > 2)
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.ravel().tolist()}
    x = Data(floats(r, pick(r, 1, 2), 3 * block.prod(), counts.prod()))
    return Case([x, reach - pads.sum(0) + r.integers(strides), block], attributes)


def matmul(r):
    batch, (rows, shared, columns) = sizes(r, 2)[: r.integers(3)], sizes(r, 3)
    right = pick(r, (shared, columns), (*batch, shared, columns), (shared,))
    left = pick(r, (*batch, rows, shared), (*batch, rows, shared), (shared,))
    return Case([Data(floats(r, *left)), pick(r, Data, np.asarray)(floats(r, *right))])


def gemm(r):
    (rows, shared, columns), first, second = sizes(r, 3), pick(r, 0, 1), pick(r, 0, 1)
    left, right = floats(r, *(rows, shared)[:: 1 - 2 * first]), floats(r, *(shared, columns)[:: 1 - 2 * second])
    attributes = {"transA": first, "transB": second, "alpha": pick(r, 1.0, 0.5), "beta": pick(r, 1.0, 2.0)}
    return Case([Data(left), pick(r, Data, np.asarray)(right), *pick(r, [], [floats(r, columns)])], attributes)


def einsum(r):
    equation = pick(r, "bhid,bhjd->bhij", "bchw,bkc->bkhw", "ij,jk->ki", "abc,cd->ad", "a,b->ab")
    size = dict(zip("abcdhijkw", sizes(r, 9), strict=True))
    terms = equation.partition("->")[0].split(",")
    return Case([Data(floats(r, *map(size.get, term))) for term in terms], {"equation": equation})


def recurrent(gates):
    def case(r):
        (steps, batch, width, hidden), direction = sizes(r, 4), pick(r, "forward", "reverse", "bidirectional")
        sides, attributes = 1 + (direction == "bidirectional"), {"hidden_size": hidden, "direction": direction}
        shapes = (gates * hidden, width), (gates * hidden, hidden), (2 * gates * hidden,)
        states = pick(r, [], [Data(floats(r, sides, batch, hidden)) for _ in range(1 + (gates == 4))])
        operands = [Data(floats(r, steps, batch, width)), *(floats(r, sides, *shape) for shape in shapes), None]
        attributes |= {"linear_before_reset": pick(r, 0, 1)} if gates == 3 else {}
        return Case(operands + states, attributes, 2 + (gates == 4))

    return case


def reduce(r):
    x = Data(data(r, pick(r, 1, 2, 3, 4)).array / 3)
    axes = r.permutation(x.array.ndim)[: r.integers(x.array.ndim + 1)]
    return Case([x, axes - pick(r, 0, x.array.ndim)] if len(axes) else [x], {"keepdims": pick(r, 0, 1)})


def along(**more):
    return lambda r: Case([x := data(r)], {"axis": axis_of(r, x)} | more)


def layer_norm(r, operands=2):
    x = data(r, least=3)
    axis = axis_of(r, x)
    return Case([x, *(floats(r, *x.array.shape[axis:]) for _ in range(operands))], {"axis": axis, "epsilon": 0.01})


def channel_norm(count, **attributes):
    return lambda r: Case([maps(r, 6, pick(r, 1, 2)), *(positive(floats(r, 6)) for _ in range(count))], attributes)


def reshape(r):
    factors = r.permutation([2, 2, 3, 1, 5, 1])
    old, new = ([int(part.prod()) for part in np.split(factors, np.sort(r.integers(0, 7, 3)))] for _ in range(2))
    return Case([Data(floats(r, *old)), ints(*pick(r, new, new[::-1]))])


def concat(r):
    x = data(r)
    axis = axis_of(r, x)
    parts = [np.take(x.array, r.integers(x.array.shape[axis], size=r.integers(1, 4)), axis) for _ in range(7)]
    return Case([x, *(pick(r, Data, Data, np.asarray)(part) for part in parts[: r.integers(8)])], {"axis": axis})


def slicing(r):
    x = data(r, least=4)
    axes = r.permutation(x.array.ndim)[: r.integers(1, 3)]
    bounds = [pick(r, (0, 99, 2), (1, 99, 2), (1, -1, 1), (-1, -99, -1), (-3, 2**63 - 1, 1), (0, 4, 3)) for _ in axes]
    starts, ends, steps = np.array(bounds).T
    return Case([x, starts, ends, axes, steps])


def pad(r):
    x, mode = data(r, pick(r, 2, 3, 4), least=4), pick(r, "constant", "constant", "reflect", "edge", "wrap")
    widths = r.integers(-(mode == "constant"), 3, 2 * x.array.ndim)
    return Case([x, widths, pick(r, None, np.float32(1.5))], {"mode": mode})


def gather(r):
    x = data(r, pick(r, 1, 2, 3))
    axis = axis_of(r, x)
    indices = np.asarray(r.integers(x.array.shape[axis], size=pick(r, (), (3,), (2, 20))))
    operands = pick(r, [x, indices - pick(r, 0, x.array.shape[axis])], [x, Data(indices)], [x.array, Data(indices)])
    return Case(operands, {"axis": axis})


def gather_elements(r):
    x = data(r, 3, least=2)
    axis = axis_of(r, x)
    indices = r.integers(x.array.shape[axis], size=r.integers(1, np.add(x.array.shape, 1)))
    return Case([x, pick(r, Data, np.asarray)(indices)], {"axis": axis})


def top_k(r):
    x = data(r, least=3)
    return Case([x, ints(pick(r, 1, 3))], {"axis": axis_of(r, x), "largest": pick(r, 0, 1)}, 2)


def repeats(r):
    return Case([x := data(r, pick(r, 1, 2, 3)), r.choice([1, 2, 7, 20], x.array.ndim)])


PLAIN = ("Abs", "Neg", "Exp", "Sin", "Cos", "Tanh", "Relu", "Floor", "Ceil", "Round", "Sign", "Sigmoid", "HardSwish",
         "Erf", "Softplus", "Mish", "Selu", "Identity", "Dropout")  # fmt: skip
REDUCTIONS = ("Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "SumSquare")
CASES = {
    **dict.fromkeys(PLAIN, unary()),
    **dict.fromkeys(("Sqrt", "Log", "Reciprocal"), unary(positive)),
    **dict.fromkeys(("Add", "Sub", "Mul"), lambda r: binary(pick(r, np.asarray, np.asarray, whole))(r)),
    **dict.fromkeys(("Sum", "Max", "Min"), binary(count=3)),
    **dict.fromkeys(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"), binary(whole)),
    **dict.fromkeys(("And", "Or", "Xor"), binary(lambda array: array > 0)),
    **dict.fromkeys((f"Reduce{name}" for name in REDUCTIONS), reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Flatten"), along()),
    **dict.fromkeys(("ArgMax", "ArgMin"), lambda r: along(keepdims=pick(r, 0, 1))(r)),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), lambda r: Case([maps(r, 3, pick(r, 1, 2, 3))])),
    "Not": unary(lambda array: array > 0),
    "IsNaN": unary(lambda array: np.where(array > 1, np.float32("nan"), array)),
    "Div": lambda r: binary(pick(r, positive, whole))(r),
    "Mod": binary(whole),
    "Pow": lambda r: Case([Data(positive(data(r).array)), np.float32(pick(r, 2, 3, 0.5, -0.5, 1, 1.7))]),
    "Where": lambda r: Case([Data(partner(r, x := data(r)) > 0), x, partner(r, x)]),
    "Cast": lambda r: unary(pick(r, np.abs, whole, lambda array: array > 0), to=(1, 6, 7, 9))(r),
    "CastLike": lambda r: Case([Data(whole(data(r).array)), np.float32(0)]),
    "Clip": clip,
    "HardSigmoid": unary(alpha=(1 / 6, 0.2), beta=(0.5, 0.3)),
    "LeakyRelu": unary(alpha=(0.1, 0.001, 2.0)),
    "Elu": unary(alpha=(1.0, 0.5)),
    "Gelu": unary(approximate=("none", "tanh")),
    "PRelu": lambda r: Case([x := data(r, pick(r, 2, 3, 4)), partner(r, x)]),
    "Conv": conv,
    "ConvTranspose": lambda r: conv(r, is_transposed=True),
    "MaxPool": pool,
    "AveragePool": lambda r: pool(r, count_include_pad=pick(r, 0, 1)),
    "Resize": resize,
    "GridSample": grid_sample,
    "Col2Im": col2im,
    "MatMul": matmul,
    "Gemm": gemm,
    "Einsum": einsum,
    "STFT": lambda r: Case([Data(floats(r, 2, 60, 1)), np.int64(r.integers(1, 9)), floats(r, pick(r, 8, 16))]),
    "LSTM": recurrent(4),
    "GRU": recurrent(3),
    "RNN": recurrent(1),
    "BatchNormalization": channel_norm(4),
    "InstanceNormalization": channel_norm(2),
    "GroupNormalization": channel_norm(2, num_groups=2),
    "LayerNormalization": lambda r: layer_norm(r, pick(r, 1, 2)),
    "RMSNormalization": lambda r: layer_norm(r, 1),
    "LpNormalization": lambda r: along(p=pick(r, 1, 2))(r),
    "TopK": top_k,
    "CumSum": lambda r: Case([x := data(r), np.int64(axis_of(r, x))], {"reverse": pick(r, 0, 1), "exclusive": 1}),
    "Reshape": reshape,
    "Squeeze": lambda r: Case([Data(data(r, 3).array[:, None]), ints(1)]),
    "Unsqueeze": lambda r: Case([x := data(r), ints(axis_of(r, x))]),
    "Transpose": lambda r: Case(
        [
            x := data(r, r.integers(1, 7)),
        ],
        {"perm": r.permutation(x.array.ndim).tolist()},
    ),
    "Expand": lambda r: Case([Data(partner(r, x := data(r))), ints(*x.array.shape)]),
    "Tile": repeats,
    "Concat": concat,
    "Split": lambda r: Case([Data(floats(r, 6, 6, 6)), ints(1, 3, 2)], {"axis": pick(r, 0, 1, -1)}, 3),
    "Slice": slicing,
    "Pad": pad,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": lambda r: Case([data(r, 3, least=3), r.integers(-3, 3, (2, 4, pick(r, 1, 2, 3)))]),
    "ScatterND": lambda r: Case([x := data(r, 3, least=3), ints([2], [0]), Data(floats(r, 2, *x.array.shape[1:]))]),
    "DepthToSpace": lambda r: Case([maps(r, 12, 2)], {"blocksize": 2, "mode": pick(r, "DCR", "CRD")}),
    "SpaceToDepth": lambda r: Case([Data(floats(r, 2, 3, 6, 12))], {"blocksize": pick(r, 2, 3)}),
}
