"""TensorFlow's operators in StableHLO, one rule for each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.backends.tensorflow.emit.stablehlo.text import Body, Value, array, is_open
from quantkit.backends.tensorflow.flow import Flow, Node, output_index
from quantkit.backends.tensorflow.ops import FAKE_QUANTS, fake_quant_range, nudged_qparams
from quantkit.errors import ModelError
from quantkit.model.arithmetic import Array


@dataclass(frozen=True, kw_only=True)
class Step:
    """One output of one node."""

    body: Body
    flow: Flow
    node: Node
    tensor: str
    result: Value  # without a name yet
    values: Mapping[str, Value]

    def __getitem__(self, position: int) -> Value:
        return self.values[self.node.inputs[position]]

    def operands(self) -> list[Value]:
        return [self[position] for position in range(len(self.node.inputs))]

    def setting(self, position: int) -> Array:
        value = self.flow.value(self.node.inputs[position])
        if value is None:
            raise self.refusal("one of its settings is computed at run time")
        return value

    def refusal(self, reason: str) -> ModelError:
        return no_form(f"{self.node.op} {self.node.name!r}", reason)

    def map(self, op: str, *operands: Value | float) -> Value:
        """An element-wise operator whose operands and result are all like the step's result."""
        body, like = self.body, self.result
        full = [body.broadcast(x, like.shape) if isinstance(x, Value) else body.filled(x, like) for x in operands]
        return body.op(op, full, like)

    def compare(self, direction: str, left: Value, right: Value | float) -> Value:
        shape = self.result.shape
        other = right if isinstance(right, Value) else self.body.constant(np.array(right, left.dtype))
        operands = [self.body.broadcast(value, shape) for value in (left, other)]
        attrs = f"comparison_direction = #stablehlo<comparison_direction {direction}>"
        return self.body.op("compare", operands, Value("", shape, "bool"), attrs=attrs)


def no_form(what: str, reason: str) -> ModelError:
    return ModelError(f"Cannot write {what} as StableHLO: {reason}. The target 'xla' takes this model as it is.")


def extreme(dtype: str, sign: int) -> float:
    if np.dtype(dtype).kind not in "iu":
        return sign * math.inf
    return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min


def _cast(s: Step) -> Value:
    if s.result.quantized:
        op = "uniform_quantize"
    elif s[0].quantized:
        op = "uniform_dequantize"
    else:
        op = "convert"
    return s.body.op(op, [s[0]], s.result)


def _reduced(s: Step, combiner: str, value: Value, axes: Sequence[int]) -> Value:
    """With the reduced axes kept."""
    start = 0 if combiner == "add" else extreme(value.dtype, 1 if combiner == "minimum" else -1)
    rest = tuple(size for axis, size in enumerate(value.shape) if axis not in axes)
    reduced = s.body.reduce("reduce", combiner, value, start, rest, f"dimensions = {array(axes)}")
    return s.body.reshape(reduced, tuple(1 if axis in axes else size for axis, size in enumerate(value.shape)))


def _reduction(combiner: str, s: Step) -> Value:
    axes = sorted(set((s.setting(1).ravel() % max(len(s[0].shape), 1)).tolist()))
    result = s.body.reshape(_reduced(s, combiner, s[0], axes), s.result.shape)
    if s.node.op != "Mean":
        return result
    count = math.prod(s[0].shape[axis] for axis in axes)
    if is_open(count):
        raise s.refusal("it averages over the open batch")
    return s.map("divide", result, count)


def _softmax(s: Step) -> Value:
    last = [len(s.result.shape) - 1]
    shifted = s.map("subtract", s[0], _reduced(s, "maximum", s[0], last))
    powers = s.map("exponential", shifted)
    total = _reduced(s, "add", powers, last)
    if s.node.op == "Softmax":
        return s.map("divide", powers, total)
    return s.map("subtract", shifted, s.body.op("log", [total], total))


def _elu(s: Step, slope: float = 1.0) -> Value:
    negative = s.map("multiply", s.map("exponential_minus_one", s[0]), slope)
    return s.map("select", s.compare("GT", s[0], 0), s[0], negative)


def _erfc(s: Step) -> Value:
    """Formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7. StableHLO has no error function."""
    size = s.map("abs", s[0])
    t = s.map("divide", 1, s.map("add", s.map("multiply", size, 0.3275911), 1))
    series = s.body.filled(0, s.result)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = s.map("multiply", s.map("add", series, coefficient), t)
    tail = s.map("multiply", series, s.map("exponential", s.map("negate", s.map("multiply", size, size))))
    return s.map("select", s.compare("LT", s[0], 0), s.map("subtract", 2, tail), tail)


def _fake_quant(s: Step) -> Value:
    low, high = fake_quant_range(s.node, [s.setting(position) for position in range(1, len(s.node.inputs))])
    scale, zero_point = map(float, nudged_qparams(low, high, s.node["num_bits"], s.node["narrow_range"]))
    steps = s.map("floor", s.map("add", s.map("divide", s[0], scale), 0.5))
    first = 1 if s.node["narrow_range"] else 0
    last = 2 ** s.node["num_bits"] - 1
    return s.map("multiply", s.map("clamp", first - zero_point, steps, last - zero_point), scale)


def _pad(s: Step) -> Value:
    if s.node.op == "XlaPad":
        fill = s[1]
        before, after, between = s.setting(2), s.setting(3), s.setting(4)
    else:
        fill = s[2] if s.node.op == "PadV2" else s.body.constant(np.zeros((), s.result.dtype))
        before, after = s.setting(1).T
        between = np.zeros(len(s.result.shape), int)
    sides = {"edge_padding_low": before, "edge_padding_high": after, "interior_padding": between}
    attrs = ", ".join(f"{name} = {array(amounts.tolist())}" for name, amounts in sides.items())
    return s.body.op("pad", [s[0], fill], s.result, attrs=attrs)


def _sliced(s: Step, value: Value, ranges: Sequence[range]) -> Value:
    if any(is_open(size) and r != range(size) for size, r in zip(value.shape, ranges, strict=True)):
        raise s.refusal("it cuts the open batch")
    backwards = [axis for axis, r in enumerate(ranges) if r.step < 0]
    if backwards:
        value = s.body.op("reverse", [value], value, attrs=f"dimensions = {array(backwards)}")
        ranges = [
            range(n - 1 - r.start, n - 1 - r.stop, -r.step) if r.step < 0 else r
            for n, r in zip(value.shape, ranges, strict=True)
        ]
    return s.body.reshape(s.body.slice(value, ranges), s.result.shape)


def _strided_slice(s: Step) -> Value:
    shape = s[0].shape
    ranges: list[range] = []
    specs = list(zip(s.setting(1).tolist(), s.setting(2).tolist(), s.setting(3).tolist(), strict=True))

    def has(mask: str, index: int) -> bool:
        return bool(s.node[f"{mask}_mask"] >> index & 1)

    for index, (start, stop, step) in enumerate(specs):
        if has("ellipsis", index):
            later = sum(1 for other in range(index + 1, len(specs)) if not has("new_axis", other))
            ranges += map(range, shape[len(ranges) : len(shape) - later])
        elif has("shrink_axis", index) and not has("new_axis", index):
            ranges.append(range(shape[len(ranges)])[start : start + 1 or None])
        elif not has("new_axis", index):
            cut = slice(None if has("begin", index) else start, None if has("end", index) else stop, step)
            ranges.append(range(shape[len(ranges)])[cut])
    return _sliced(s, s[0], [*ranges, *map(range, shape[len(ranges) :])])


def _slice(s: Step) -> Value:
    return _sliced(s, s[0], [range(at, at + n) for at, n in zip(s.setting(1).tolist(), s.result.shape, strict=True)])


def _split(s: Step) -> Value:
    op = s.node.op
    index = output_index(s.tensor)
    value = s[1] if op == "Split" else s[0]
    axis = s.node["axis"] if op == "Unpack" else int(s.setting(0 if op == "Split" else 2))
    axis %= len(value.shape)
    size = 1 if op == "Unpack" else s.result.shape[axis]
    start = index * size
    if op == "SplitV":
        sizes = s.setting(1)
        start = int(np.where(sizes < 0, value.shape[axis] - sizes.sum() - 1, sizes)[:index].sum())
    return _sliced(s, value, [range(start, start + size) if a == axis else range(n) for a, n in enumerate(value.shape)])


def _concat(s: Step) -> Value:
    shape = s.result.shape
    if s.node.op == "Pack":
        axis = s.node["axis"] % len(shape)
        parts = [s.body.reshape(value, (*shape[:axis], 1, *shape[axis + 1 :])) for value in s.operands()]
    else:
        axis = int(s.setting(-1)) % len(shape)
        parts = s.operands()[:-1]
    return s.body.op("concatenate", parts, s.result, attrs=f"dimension = {axis} : i64")


def _tile(s: Step) -> Value:
    pairs = [(new // max(old, 1), old) for old, new in zip(s[0].shape, s.result.shape, strict=True)]
    spaced = s.body.reshape(s[0], tuple(size for _, old in pairs for size in (1, old)))
    return s.body.reshape(s.body.broadcast(spaced, tuple(size for pair in pairs for size in pair)), s.result.shape)


def _gather(s: Step) -> Value:
    table, indices = s[0], s[1]
    axis = int(s.setting(2)) % len(table.shape)
    if s.node["batch_dims"]:
        raise s.refusal("it has batch dimensions")
    offsets = [a for a in range(len(s.result.shape)) if not axis <= a < axis + len(indices.shape)]
    sizes = tuple(1 if a == axis else size for a, size in enumerate(table.shape))
    numbers = (
        f"dimension_numbers = #stablehlo.gather<offset_dims = {offsets}, collapsed_slice_dims = [{axis}], "
        f"start_index_map = [{axis}], index_vector_dim = {len(indices.shape)}>"
    )
    if any(map(is_open, sizes)):
        return s.body.op("dynamic_gather", [table, indices, s.body.sizes(sizes)], s.result, attrs=numbers)
    return s.body.op("gather", [table, indices], s.result, attrs=f"{numbers}, slice_sizes = {array(sizes)}")


def _blocks(s: Step) -> Value:
    batch, height, width, channels = s[0].shape
    n = s.node["block_size"]
    if s.node["data_format"] != "NHWC":
        raise s.refusal("its channels are not last")
    deep = s.node.op == "DepthToSpace"
    shape = (batch, height, width, n, n, channels // n**2) if deep else (batch, height // n, n, width // n, n, channels)
    return s.body.reshape(s.body.transpose(s.body.reshape(s[0], shape), [0, 1, 3, 2, 4, 5]), s.result.shape)


def _shape(s: Step) -> Value:
    return s.body.op("convert", [s.body.sizes(s[0].shape)], s.result)


def _squared_difference(s: Step) -> Value:
    difference = s.map("subtract", s[0], s[1])
    return s.map("multiply", difference, difference)


def _add_all(s: Step) -> Value:
    total, *rest = s.operands()
    for value in rest:
        total = s.map("add", total, value)
    return total


Rule = Callable[[Step], Value]
_SAME = {
    **{"AddV2": "add", "BiasAdd": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide", "Pow": "power"},
    **{"Maximum": "maximum", "Minimum": "minimum", "Abs": "abs", "Neg": "negate", "Exp": "exponential", "Log": "log"},
    **{"Log1p": "log_plus_one", "Sqrt": "sqrt", "Rsqrt": "rsqrt", "Tanh": "tanh", "Sigmoid": "logistic", "Sin": "sine"},
    **{"Cos": "cosine", "Floor": "floor", "Ceil": "ceil", "Rint": "round_nearest_even", "Sign": "sign"},
    **{"LogicalAnd": "and", "LogicalOr": "or", "LogicalNot": "not", "SelectV2": "select"},
}
_COMPARISONS = {"Equal": "EQ", "NotEqual": "NE", "Less": "LT", "LessEqual": "LE", "Greater": "GT", "GreaterEqual": "GE"}
RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME, lambda s: s.map(_SAME[s.node.op], *s.operands())),
    **dict.fromkeys(_COMPARISONS, lambda s: s.compare(_COMPARISONS[s.node.op], s[0], s[1])),
    **dict.fromkeys(
        ("Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims"), lambda s: s.body.reshape(s[0], s.result.shape)
    ),
    **dict.fromkeys(("Pad", "PadV2", "XlaPad"), _pad),
    **dict.fromkeys(("Split", "SplitV", "Unpack"), _split),
    **dict.fromkeys(("ConcatV2", "Pack"), _concat),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(FAKE_QUANTS, _fake_quant),
    **dict.fromkeys(("Sum", "Mean"), partial(_reduction, "add")),
    "Max": partial(_reduction, "maximum"),
    "Min": partial(_reduction, "minimum"),
    "AddN": _add_all,
    "BroadcastTo": lambda s: s.body.broadcast(s[0], s.result.shape),
    "Cast": _cast,
    "ClipByValue": lambda s: s.map("clamp", s[1], s[0], s[2]),
    "Elu": _elu,
    "Erf": lambda s: s.map("subtract", 1, _erfc(s)),
    "Erfc": _erfc,
    "Fill": lambda s: s.body.broadcast(s[1], s.result.shape),
    "GatherV2": _gather,
    "LeakyRelu": lambda s: s.map("select", s.compare("GT", s[0], 0), s[0], s.map("multiply", s[0], s.node["alpha"])),
    "OnesLike": lambda s: s.body.filled(1, s.result),
    "Reciprocal": lambda s: s.map("divide", 1, s[0]),
    "Relu": lambda s: s.map("maximum", s[0], 0),
    "Relu6": lambda s: s.map("clamp", 0, s[0], 6),
    "Selu": lambda s: s.map("multiply", _elu(s, 1.6732632423543772), 1.0507009873554805),
    "Shape": _shape,
    "Slice": _slice,
    "Softplus": lambda s: s.map(
        "add",
        s.map("maximum", s[0], 0),
        s.map("log_plus_one", s.map("exponential", s.map("negate", s.map("abs", s[0])))),
    ),
    "Square": lambda s: s.map("multiply", s[0], s[0]),
    "SquaredDifference": _squared_difference,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": lambda s: s.body.transpose(s[0], (s.setting(1) % len(s.result.shape)).tolist()),
    "ZerosLike": lambda s: s.body.filled(0, s.result),
}
# These take an input only for the shape that it states, which is known already.
SHAPE_INPUTS = {
    **dict.fromkeys(("Reshape", "BroadcastTo", "Tile", "ResizeBilinear", "ResizeNearestNeighbor"), 1),
    **dict.fromkeys(("Fill", "Conv2DBackpropInput", "Conv3DBackpropInputV2"), 0),
    "Slice": 2,
}
