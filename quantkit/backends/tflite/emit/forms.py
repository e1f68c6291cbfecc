"""Hands each reader a tensor in the form that it wants: float or with some qparams, converted once for each form."""

from collections.abc import Mapping

import numpy as np

from quantkit.backends.tflite.program import Node, Value, options
from quantkit.model.arithmetic import Array, IntType, QParams

Form = QParams | None  # None is float


class Forms:
    """Collects the nodes of one new body. It knows tensors by the prepared program's values."""

    def __init__(self, ports: Mapping[Value, Form], coded: Mapping[Value, Value]) -> None:
        """`coded` has the int8 form of each constant that is decoded for those who read it in float."""
        self._coded = coded
        self.nodes: list[Node] = []
        self._ports = ports
        self._written: dict[Value, Value] = {}
        self._forms: dict[tuple[Value, Form], Value] = {}
        self._dequantized: dict[Value, Value] = {}

    def write(self, value: Value, form: Form) -> Value:
        """The tensor for a kernel, or the body's caller, to write `value` into."""
        if not value.is_float:
            return value
        self._written[value] = self._new(value, form, bears_name=self._ports.get(value, form) == form)
        return self._written[value]

    def apply_qat_qparams(self, value: Value, *, is_input: bool = False) -> None:
        """A float result is rounded with its QAT qparams, since the model relies on their clipping."""
        unrounded = self.as_written(value)
        if value.qat_qparams and unrounded.is_float:
            if not is_input:  # the tensor's name goes to what its readers see
                unrounded.name = f"{value.name};unrounded"
                unrounded.port_name = None
            self._written[value] = codes = self.read(value, value.qat_qparams)
            if not is_input and value not in self._ports:
                codes.name = value.name
            del self._forms[value, None]

    def alias(self, codes: Value, same: Value) -> None:
        """Lets the readers of an integer tensor read another that holds the same codes."""
        self._written[codes] = same

    def adopt(self, value: Value, codes: Value) -> None:
        """Notes that `value` already exists as these integers."""
        self._written[value] = self._forms[value, codes.qparams] = self.as_written(codes)

    def as_written(self, value: Value) -> Value:
        return self._written.get(value, value)

    def read(self, value: Value, form: Form) -> Value:
        if form is None and value in self._coded:
            return self.dequantize(self._coded[value])
        if not value.is_float or (form is None and value not in self._written):
            return self.as_written(value)
        if (value, form) not in self._forms:
            if form and value.floats is not None:
                self._new(value, form, bears_name=False).data = form.quantize(value.floats)
            else:
                source = self.as_written(value)
                if form and source.qparams and {form.type, source.qparams.type} == {IntType.U8, IntType.I16}:
                    unsigned = form if form.type is IntType.U8 else source.qparams
                    source = self.read(value, unsigned.as_type(IntType.I8))  # no kernel converts between these two
                is_port = value in self._ports and self._ports[value] == form
                self.convert(source, self._new(value, form, bears_name=is_port))
        return self._forms[value, form]

    def convert(self, source: Value, result: Value) -> Value:
        if result.is_float:
            op = "DEQUANTIZE"
            version = {"UINT8": 1, "INT8": 2, "INT16": 3}[source.type]
            if source.scales and source.scales.scale.size > 1:
                version = 5
        else:
            op = "QUANTIZE"
            version = 2 if result.type == "INT16" else 1
        self.nodes.append(Node(op=op, inputs=[source], outputs=[result], version=version))
        return result

    def dequantize(self, source: Value) -> Value:
        if not source.is_float and source not in self._dequantized:
            self._dequantized[source] = self.convert(source, source.with_qparams(f"{source.name};float", None))
        return self._dequantized.get(source, source)

    def multiply(self, source: Value, channel_scales: Value | Array, result: Value) -> Value:
        if not isinstance(channel_scales, Value):
            channel_scales = Value.constant(f"{result.name};factors", channel_scales.astype(np.float32))
        self.nodes.append(Node(op="MUL", inputs=[source, channel_scales], outputs=[result], options=options("Mul")))
        return result

    def _new(self, value: Value, form: Form, *, bears_name: bool) -> Value:
        """One form bears the tensor's name. The others add a part after ";", as the converter does when it fuses."""
        suffix = form.type.dtype.name if form else "float"
        new = value.with_qparams(value.name if bears_name else f"{value.name};{suffix}", form)
        new.port_name = value.port_name if bears_name else None
        self._forms[value, form] = new
        return new
