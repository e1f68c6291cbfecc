"""Writes a plan down as a new program."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.backends.tflite.emit.forms import Form, Forms
from quantkit.backends.tflite.lift.edges import Slot
from quantkit.backends.tflite.lift.units import BORDER_OPS, Lifted, operands
from quantkit.backends.tflite.lift.weights import as_stored
from quantkit.backends.tflite.lift.windows import with_folded_width
from quantkit.backends.tflite.native.program import Body, Node, Program, Scales, Value
from quantkit.backends.tflite.ops import SHAPE_READERS, Row, row_of
from quantkit.model.arithmetic import Array, IntType
from quantkit.model.graph import Kind, Mode, Unit
from quantkit.model.plan import Plan, UnitPlan

_FLOAT = UnitPlan(mode=Mode.FLOAT, reason="")


def emit(lifted: Lifted, plan: Plan) -> Program:
    """A unit that the plan leaves out stays float."""
    slots: dict[Slot, Form] = {}
    arrivals: dict[Value, Form] = {}
    for name, edge in lifted.edges.items():
        decided = plan.units.get(name, _FLOAT)
        form = next(iter((*decided.outputs, *decided.inputs)), None)
        slots |= dict.fromkeys(edge.sources, form)
        arrivals |= dict.fromkeys(edge.targets, form)
    program = lifted.program
    entered, bodies = {entry.body for entry in program.entries}, list(program.bodies)
    for index in program.reached():
        body = bodies[index]
        ports = {v: plan.ports.get(v.name) for v in (*body.inputs, *body.outputs)} if index in entered else {}
        bodies[index] = _Emitter(lifted.units, plan, slots, arrivals, ports).body(body)
    return replace(program, bodies=bodies)


class _Emitter:
    def __init__(
        self,
        units: Mapping[Node, Unit],
        plan: Plan,
        slots: Mapping[Slot, Form],
        arrivals: Mapping[Value, Form],
        ports: Mapping[Value, Form],
    ) -> None:
        self._units, self._plan, self._slots, self._arrivals, self._ports = units, plan, slots, arrivals, ports
        self._forms = Forms(ports)

    def body(self, old: Body) -> Body:
        forms = self._forms
        inputs = [forms.write(value, self._ports.get(value) or self._arrivals.get(value)) for value in old.inputs]
        for value in old.inputs:
            forms.apply_qat_qparams(value, is_input=True)
        for node in old.nodes:
            self._node(node)
            for value in node.outputs:
                forms.apply_qat_qparams(value)
        wanted = (self._ports.get(value) or self._slots.get((old, place)) for place, value in enumerate(old.outputs))
        outputs = list(map(forms.read, old.outputs, wanted))
        return replace(old, inputs=inputs, outputs=outputs, nodes=forms.nodes)

    def _node(self, old: Node) -> None:
        forms, unit, node = self._forms, self._units.get(old), old.copy()
        plan = self._plan.units.get(unit.name, _FLOAT) if unit else _FLOAT
        if old.op in SHAPE_READERS:
            node.inputs = [forms.as_written(old.operands[0])]
            forms.nodes.append(node)
        elif unit and unit.kind is Kind.MOVE and old.op in BORDER_OPS:
            self._border(node)
        elif unit and plan.mode is not Mode.FLOAT and (row := row_of(old)):
            self._quantized(node, unit, row, plan)
        else:
            node.inputs = [v and forms.read(v, self._slots.get((old, place))) for place, v in enumerate(old.inputs)]
            node.outputs = [forms.write(value, self._arrivals.get(value)) for value in old.outputs]
            forms.nodes.append(node)

    def _border(self, node: Node) -> None:
        """Where the model already enters or leaves integers, no second conversion is added."""
        forms, source, result = self._forms, node.operands[0], node.outputs[0]
        if node.op == "DEQUANTIZE":
            forms.adopt(result, source)
        elif forms.as_written(source).qparams == result.qparams and result.port_name is None:
            forms.alias(result, forms.as_written(source))
        else:
            forms.convert(forms.as_written(source), result)

    def _quantized(self, node: Node, unit: Unit, row: Row, plan: UnitPlan) -> None:
        forms, results = self._forms, node.outputs
        weights = dict(as_stored(node, row, plan, unit.name)) if plan.weights else {}
        places = operands(node, unit)
        wanted: dict[int, Form] = dict(zip(places, plan.inputs, strict=False))
        for place, value in enumerate(node.inputs):
            if value and place in places and plan.input_channel_scales is not None:
                scaled = value.with_qparams(f"{unit.name};scaled", None)
                forms.multiply(forms.read(value, None), plan.input_channel_scales, scaled)
                qparams = wanted.get(place)
                node.inputs[place] = (
                    forms.convert(scaled, scaled.with_qparams(f"{scaled.name};int", qparams)) if qparams else scaled
                )
            elif value:
                node.inputs[place] = forms.read(value, wanted.get(place))
        if unit.kind is Kind.EMBEDDING:
            self._lookup(node, plan, weights[0])
            return
        for place, codes in weights.items():
            node.inputs[place] = forms.dequantize(codes) if plan.mode is Mode.WEIGHT_ONLY else codes
        if row.layout and row.layout.bias and (bias := _bias(unit, plan, weights[row.layout.weights[0]])):
            node.set_input(row.layout.bias, bias)
        _set_kernel(node, row, plan)
        all_qparams = iter(plan.outputs)
        if plan.output_channel_scales is None:
            node.outputs = [
                forms.write(value, next(all_qparams, None) if value.is_float else None) for value in results
            ]
        else:
            node.outputs = [results[0].with_qparams(f"{unit.name};unscaled", next(all_qparams, None))]
        forms.nodes += with_folded_width(node, plan.relayout) if plan.relayout else [node]
        if plan.output_channel_scales is not None:
            forms.multiply(
                forms.dequantize(forms.nodes[-1].outputs[0]), plan.output_channel_scales, forms.write(results[0], None)
            )

    def _lookup(self, node: Node, plan: UnitPlan, table: Value) -> None:
        """Rows are looked up as codes. With a scale for each row, the scales are looked up too."""
        forms, result = self._forms, node.outputs[0]
        assert table.scales
        scale = table.scales.scale
        channel_scales: list[Value | Array] = [] if plan.output_channel_scales is None else [plan.output_channel_scales]
        if (scale != scale[0]).any():
            ones = (1,) * (len(table.dims) - 1)
            column = Value.constant(f"{result.name};scales", scale.reshape(-1, *ones))
            found = result.with_qparams(f"{result.name};row_scales", None)
            found.dims = (*found.dims[: -len(ones)], *ones)
            found.shape = found.shape and (*found.shape[: -len(ones)], *ones)
            forms.nodes.append(replace(node, inputs=[column, node.inputs[1]], outputs=[found]))
            channel_scales.insert(0, found)
            scale = np.ones(1)
        table.scales = Scales.symmetric(scale[:1])
        rows = (
            result.with_qparams(f"{result.name};codes", table.qparams)
            if channel_scales
            else forms.write(result, table.qparams)
        )
        forms.nodes.append(replace(node, inputs=[table, node.inputs[1]], outputs=[rows], version=max(node.version, 2)))
        for factor in channel_scales:
            product = (
                forms.write(result, None)
                if factor is channel_scales[-1]
                else rows.with_qparams(f"{rows.name};scaled", None)
            )
            rows = forms.multiply(forms.dequantize(rows), factor, product)


def _bias(unit: Unit, plan: UnitPlan, weights: Value) -> Value | None:
    name = f"{unit.name};b"
    if plan.mode is not Mode.STATIC:
        return None if plan.bias is None else Value.constant(name, plan.bias.astype(np.float32))
    assert weights.scales and plan.weights
    codes = plan.bias_codes
    if codes is None:  # the convolutions' integer kernels need one
        codes = np.zeros(
            math.prod(plan.weights.codes.shape[:2]), np.int64 if plan.inputs[0].type is IntType.I16 else np.int32
        )
    return Value.constant(name, codes, Scales.symmetric(np.float32(plan.inputs[0].scale) * weights.scales.scale))


def _set_kernel(node: Node, row: Row, plan: UnitPlan) -> None:
    """Sets the operator's version, and the options that choose among its kernels."""
    all_qparams, version = (*plan.inputs, *plan.outputs), node.version
    if plan.mode is Mode.DYNAMIC and row.layout and plan.weights:
        version = (0 if plan.weights.per_channel else row.layout.hybrid_per_tensor) or row.layout.hybrid
        if hasattr(node.options, "asymmetricQuantizeInputs"):
            node.set_options(asymmetricQuantizeInputs=True)
    elif all_qparams and all_qparams[0].type is IntType.I16:
        version = row.int16
        if node.op in ("ADD", "SUB") and node.options:
            node.set_options(potScaleInt16=False)
    elif all_qparams:
        scales_up = node.op == "MUL" and all_qparams[0].scale * all_qparams[1].scale >= all_qparams[2].scale
        version = 3 if scales_up else row.int8
    node.version = max(node.version, version)
