"""One StableHLO function as it is written, line by line.

Shapes are static here, with a prime standing in for an open batch. Its multiples are printed as `?`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quantkit.model.arithmetic import Array

BATCH = 8191  # small enough that a product of sizes stays within int32
Dims = tuple[int, ...]
ELEMENTS = {
    **{"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "bool": "i1"},
    **{f"{sign}int{bits}": f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_LARGEST_INLINE = 16  # values; larger constants stand at the end of the module


@dataclass(frozen=True)
class Value:
    name: str
    shape: Dims
    dtype: str  # NumPy's name for how it is stored
    quantized: str | None = None  # its `!quant.uniform` type

    @property
    def type(self) -> str:
        sizes = "".join("?x" if is_open(size) else f"{size}x" for size in self.shape)
        return f"tensor<{sizes}{self.quantized or ELEMENTS[self.dtype]}>"


def is_open(size: int) -> bool:
    return size > 0 and size % BATCH == 0


def quoted(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text.encode())
    return '"' + "".join(plain) + '"'


def unquoted(text: str) -> str:
    return re.sub(rb"\\([0-9A-F]{2})", lambda match: bytes.fromhex(match[1].decode()), text[1:-1].encode()).decode()


def array(values: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, values))}>" if len(values) else "array<i64>"


def listed(values: Sequence[object]) -> str:
    return f"[{', '.join(map(str, values))}]"


@dataclass(kw_only=True)
class Body:
    constants: dict[tuple[str, bytes], str]  # the module's: the function that returns each large one
    lines: list[str] = field(default_factory=list)
    batch: Value | None = None  # an argument whose first axis is open
    location: str = ""
    _known: dict[object, Value] = field(default_factory=dict)

    def line(self, text: str, like: Value, shape: Dims | None = None) -> Value:
        """`text` ends where the result's type goes."""
        result = Value(f"%{len(self.lines)}", like.shape if shape is None else shape, like.dtype, like.quantized)
        location = f" loc({quoted(self.location)})" if self.location else ""
        self.lines.append(f"{result.name} = {text}{result.type}{location}")
        return result

    def op(
        self,
        name: str,
        operands: Sequence[Value],
        like: Value,
        shape: Dims | None = None,
        attrs: str = "",
        region: str = "",
    ) -> Value:
        """In MLIR's generic form, which every version of StableHLO reads alike."""
        names = ", ".join(value.name for value in operands)
        types = ", ".join(value.type for value in operands)
        extras = (f" ({region})" if region else "") + (f" {{{attrs}}}" if attrs else "")
        qualified = name if "." in name else f"stablehlo.{name}"
        return self.line(f'"{qualified}"({names}){extras} : ({types}) -> ', like, shape)

    def constant(self, values: Array, quantized: str | None = None) -> Value:
        like = Value("", values.shape, values.dtype.name, quantized)
        key = like.type, values.tobytes()
        if key not in self._known:
            if values.size <= _LARGEST_INLINE:
                self._known[key] = self.op("constant", [], like, attrs=f"value = {_literal(values)}")
            else:
                self.constants.setdefault(key, constant_function(len(self.constants), values, like))
                name = self.constants[key].split("@", 1)[1].partition("(")[0]
                self._known[key] = self.line(f"call @{name}() : () -> ", like)
        return self._known[key]

    def sizes(self, shape: Dims) -> Value:
        """The shape as a tensor of i32, computed from the batch."""
        if not any(map(is_open, shape)):
            return self.constant(np.array(shape, np.int32))
        if shape not in self._known:
            assert self.batch
            like = Value("", (len(shape),), "int32")
            batch = self.op("get_dimension_size", [self.batch], like, (), "dimension = 0 : i64")
            multiples = self.constant(np.array([size // BATCH if is_open(size) else 0 for size in shape], np.int32))
            scaled = self.op("multiply", [self.broadcast(batch, like.shape), multiples], like)
            fixed = self.constant(np.array([0 if is_open(size) else size for size in shape], np.int32))
            self._known[shape] = self.op("add", [scaled, fixed], like)
        return self._known[shape]

    def broadcast(self, value: Value, shape: Dims) -> Value:
        """As NumPy does it."""
        if value.shape == shape:
            return value
        first = len(shape) - len(value.shape)
        quantized = value.quantized.replace(":f32:0,", f":f32:{first},") if value.quantized else None
        like = Value("", shape, value.dtype, quantized)
        attrs = f"broadcast_dimensions = {array(range(first, len(shape)))}"
        if any(map(is_open, shape)):
            return self.op("dynamic_broadcast_in_dim", [value, self.sizes(shape)], like, attrs=attrs)
        return self.op("broadcast_in_dim", [value], like, attrs=attrs)

    def filled(self, number: float, like: Value) -> Value:
        return self.broadcast(self.constant(np.array(number, like.dtype), like.quantized), like.shape)

    def reshape(self, value: Value, shape: Dims) -> Value:
        if value.shape == shape:
            return value
        if any(map(is_open, shape)):
            return self.op("dynamic_reshape", [value, self.sizes(shape)], value, shape)
        return self.op("reshape", [value], value, shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        shape = tuple(value.shape[axis] for axis in order)
        return self.op("transpose", [value], value, shape, f"permutation = {array(order)}")

    def slice(self, value: Value, ranges: Sequence[range]) -> Value:
        """Steps are positive."""
        shape = tuple(map(len, ranges))
        if shape == value.shape:
            return value
        starts = tuple(r.start if r else 0 for r in ranges)
        steps = tuple(r.step for r in ranges)
        stops = tuple(r[-1] + 1 if r else 0 for r in ranges)
        if any(map(is_open, value.shape)):
            return self.op("real_dynamic_slice", [value, *map(self.sizes, (starts, stops, steps))], value, shape)
        attrs = f"start_indices = {array(starts)}, limit_indices = {array(stops)}, strides = {array(steps)}"
        return self.op("slice", [value], value, shape, attrs)

    def reduce(self, op: str, combiner: str, value: Value, start: float, shape: Dims, attrs: str) -> Value:
        scalar = Value("", (), value.dtype, value.quantized).type
        region = (
            f"{{ ^bb0(%a: {scalar}, %b: {scalar}): "
            f'%c = "stablehlo.{combiner}"(%a, %b) : ({scalar}, {scalar}) -> {scalar} '
            f'"stablehlo.return"(%c) : ({scalar}) -> () }}'
        )
        initial = self.constant(np.array(start, value.dtype), value.quantized)
        return self.op(op, [value, initial], value, shape, attrs, region)


def constant_function(index: int, values: Array, like: Value) -> str:
    return (
        f"  func.func private @constant_{index}() -> {like.type} {{\n"
        f'    %0 = "stablehlo.constant"() {{value = {_literal(values)}}} : () -> {like.type}\n'
        f"    return %0 : {like.type}\n  }}"
    )


def _literal(values: Array) -> str:
    type = Value("", values.shape, values.dtype.name).type
    readable = values.dtype.kind in "iu" or (values.dtype == np.float32 and np.isfinite(values).all())
    if values.dtype == bool or (readable and values.size <= _LARGEST_INLINE):
        formats = {"float_kind": "{:.9e}".format, "bool": lambda flag: str(flag).lower(), "int": str}
        text = np.array2string(values, separator=", ", formatter=formats, threshold=values.size)  # type: ignore[arg-type]
        return f"dense<{' '.join(text.split()) if values.size else ''}> : {type}"
    return f'dense<"0x{values.tobytes().hex().upper()}"> : {type}'
