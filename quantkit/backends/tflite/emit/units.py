"""Writes a plan down as a new program."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.backends.tflite.emit.convolutions import with_folded_width, with_own_pads
from quantkit.backends.tflite.emit.forms import Form, Forms
from quantkit.backends.tflite.emit.limits import within_limits
from quantkit.backends.tflite.emit.long_rows import with_long_rows
from quantkit.backends.tflite.emit.lstm import complete_lstm
from quantkit.backends.tflite.emit.metadata import true_metadata
from quantkit.backends.tflite.emit.ports import give_part, output_sources, take_pixels, with_parts
from quantkit.backends.tflite.emit.weights import as_stored, coded_constant
from quantkit.backends.tflite.lift.edges import Slot
from quantkit.backends.tflite.lift.units import BORDER_OPS, Lifted, operands
from quantkit.backends.tflite.ops import SHAPE_READERS, Row, row_of
from quantkit.backends.tflite.prepare.editing import drop_dead_nodes
from quantkit.backends.tflite.program import Body, Node, Program, Scales, Value
from quantkit.model.arithmetic import Array, IntType, QuantizedWeights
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
    coded = {}
    for value, unit in lifted.constants.items():
        weights = plan.units.get(unit.name, _FLOAT).weights
        if weights:
            coded[value] = coded_constant(value, unit, weights)
    program = lifted.program
    entered = {entry.body for entry in program.entries}
    bodies = list(program.bodies)
    for index in program.reached():
        body = bodies[index]
        ports = {v: plan.ports.get(v.name) for v in (*body.inputs, *body.outputs)} if index in entered else {}
        bodies[index] = _Emitter(lifted.units, plan, slots, arrivals, ports, coded).body(body)
        if lifted.for_xnnpack:
            bodies[index].nodes = list(with_long_rows(bodies[index].nodes))
    entries = [with_parts(entry, program.bodies[entry.body], plan) for entry in program.entries]
    new = replace(program, bodies=bodies, entries=entries)
    return replace(new, metadata=true_metadata(program, new, plan))


class _Emitter:
    def __init__(
        self,
        units: Mapping[Node, Unit],
        plan: Plan,
        slots: Mapping[Slot, Form],
        arrivals: Mapping[Value, Form],
        ports: Mapping[Value, Form],
        coded: Mapping[Value, Value],
    ) -> None:
        self._units = units
        self._plan = plan
        self._slots = slots
        self._arrivals = arrivals
        self._ports = ports
        self._forms = Forms(ports, coded)
        self._stored: dict[tuple[QuantizedWeights, str], dict[int, Value]] = {}

    def body(self, old: Body) -> Body:
        forms = self._forms
        inputs = list(map(self._input, old.inputs))
        for value in old.inputs:
            forms.apply_qat_qparams(value, is_input=True)
        for node in old.nodes:
            self._node(node)
            for value in node.outputs:
                forms.apply_qat_qparams(value)
        sources = output_sources(old, self._plan)
        outputs = [give_part(forms, old, part) if part else self._output(old, place) for place, part in sources]
        nodes = [new for node in forms.nodes for new in within_limits(node)]
        body = replace(old, inputs=inputs, outputs=outputs, nodes=nodes)
        if len(outputs) > len(old.outputs):
            drop_dead_nodes(body)  # those that joined the parts
        return body

    def _input(self, value: Value) -> Value:
        form = self._ports.get(value) or self._arrivals.get(value)
        layer = self._plan.pixel_layers.get(value.name)
        return take_pixels(self._forms, value, form, layer) if form and layer else self._forms.write(value, form)

    def _output(self, old: Body, place: int) -> Value:
        value = old.outputs[place]
        return self._forms.read(value, self._ports.get(value) or self._slots.get((old, place)))

    def _node(self, old: Node) -> None:
        forms = self._forms
        unit = self._units.get(old)
        node = old.copy()
        plan = self._plan.units.get(unit.name, _FLOAT) if unit else _FLOAT
        row = row_of(old)
        if old.op in SHAPE_READERS:
            node.inputs = [forms.as_written(old.operands[0])]
            forms.nodes.append(node)
        elif unit and unit.kind is Kind.MOVE and old.op in BORDER_OPS:
            self._border(node)
        elif unit and row and plan.mode is not Mode.FLOAT:
            self._quantized(node, unit, row, plan)
        else:
            for place, value in enumerate(old.inputs):
                if value and not _is_parameter(value, unit):
                    node.inputs[place] = forms.read(value, self._slots.get((old, place)))
            node.outputs = [forms.write(value, self._arrivals.get(value)) for value in old.outputs]
            forms.nodes += with_own_pads(node)

    def _border(self, node: Node) -> None:
        """Where the model already enters or leaves integers, no second conversion is added."""
        forms = self._forms
        source = node.operands[0]
        result = node.outputs[0]
        if node.op == "DEQUANTIZE":
            forms.adopt(result, source)
        elif forms.as_written(source).qparams == result.qparams and result.port_name is None:
            forms.alias(result, forms.as_written(source))
        else:
            forms.convert(forms.as_written(source), result)

    def _quantized(self, node: Node, unit: Unit, row: Row, plan: UnitPlan) -> None:
        forms = self._forms
        results = node.outputs
        weights = self._weights(node, unit, row, plan)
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
            elif value and not _is_parameter(value, unit):
                node.inputs[place] = forms.read(value, wanted.get(place))
        if unit.kind is Kind.EMBEDDING:
            self._lookup(node, plan, weights[0])
            return
        for place, codes in weights.items():
            node.inputs[place] = forms.dequantize(codes) if plan.mode is Mode.WEIGHT_ONLY else codes
        if row.layout and row.layout.bias:
            bias = _bias(unit, plan, weights[row.layout.weights[0]])
            if bias:
                node.set_input(row.layout.bias, bias)
        if plan.cell_state:
            complete_lstm(node, plan, unit.name)
        _set_kernel(node, row, plan)
        output_qparams = iter(plan.outputs)  # one for each float result
        if plan.output_channel_scales is None:
            node.outputs = [
                forms.write(value, next(output_qparams, None) if value.is_float else None) for value in results
            ]
        else:
            node.outputs = [results[0].with_qparams(f"{unit.name};unscaled", next(output_qparams, None))]
        forms.nodes += with_folded_width(node, plan.relayout) if plan.relayout else with_own_pads(node)
        if plan.output_channel_scales is not None:
            unscaled = forms.dequantize(forms.nodes[-1].outputs[0])
            forms.multiply(unscaled, plan.output_channel_scales, forms.write(results[0], None))

    def _weights(self, node: Node, unit: Unit, row: Row, plan: UnitPlan) -> dict[int, Value]:
        """Operators of one kind that share weights read one tensor. A lookup gives its table other scales."""
        if not plan.weights:
            return {}
        key = plan.weights, repr((node.op, [value and value.dims for value in node.inputs[1:]]))
        if key not in self._stored or unit.kind is Kind.EMBEDDING:
            self._stored[key] = dict(as_stored(node, row, plan, unit.name))
        return self._stored[key]

    def _lookup(self, node: Node, plan: UnitPlan, table: Value) -> None:
        """Rows are looked up as codes. With a scale for each row, the scales are looked up too."""
        forms = self._forms
        result = node.outputs[0]
        assert table.scales
        scale = table.scales.scale
        multipliers: list[Value | Array] = [] if plan.output_channel_scales is None else [plan.output_channel_scales]
        if (scale != scale[0]).any():
            ones = (1,) * (len(table.dims) - 1)
            column = Value.constant(f"{result.name};scales", scale.reshape(-1, *ones))
            found = result.with_qparams(f"{result.name};row_scales", None)
            found.dims = (*found.dims[: -len(ones)], *ones)
            if found.shape:
                found.shape = (*found.shape[: -len(ones)], *ones)
            forms.nodes.append(replace(node, inputs=[column, node.inputs[1]], outputs=[found]))
            multipliers.insert(0, found)
            scale = np.ones(1)
        table.scales = Scales.symmetric(scale[:1])
        if multipliers:
            rows = result.with_qparams(f"{result.name};codes", table.qparams)
        else:
            rows = forms.write(result, table.qparams)
        forms.nodes.append(replace(node, inputs=[table, node.inputs[1]], outputs=[rows], version=max(node.version, 2)))
        for multiplier in multipliers:
            is_last = multiplier is multipliers[-1]
            product = forms.write(result, None) if is_last else rows.with_qparams(f"{rows.name};scaled", None)
            rows = forms.multiply(forms.dequantize(rows), multiplier, product)


def _is_parameter(value: Value, unit: Unit | None) -> bool:
    """A layer's weights and bias follow its own plan, even where another operator reads them as a constant."""
    return bool(unit and unit.weights and value.data is not None and value.name not in unit.inputs)


def _bias(unit: Unit, plan: UnitPlan, weights: Value) -> Value | None:
    name = f"{unit.name};b"
    if plan.mode is not Mode.STATIC:
        return None if plan.bias is None else Value.constant(name, plan.bias.astype(np.float32))
    assert weights.scales and plan.weights
    codes = plan.bias_codes
    if codes is None and unit.kind is Kind.MATMUL and plan.inputs[0].type.bits == 8:
        return None
    if codes is None:  # the convolutions' integer kernels need one, and with 16 bits its type chooses the accumulator's
        dtype = np.int64 if plan.inputs[0].type is IntType.I16 else np.int32
        codes = np.zeros(math.prod(plan.weights.codes.shape[:2]), dtype)
    return Value.constant(name, codes, Scales.symmetric(np.float32(plan.inputs[0].scale) * weights.scales.scale))


def _set_kernel(node: Node, row: Row, plan: UnitPlan) -> None:
    """Sets the operator's version, and the options that choose among its kernels."""
    activations = (*plan.inputs, *plan.outputs)
    version = node.version
    if plan.mode is Mode.DYNAMIC and row.layout and plan.weights:
        version = row.layout.hybrid
        if row.layout.hybrid_per_tensor and not plan.weights.per_channel:
            version = row.layout.hybrid_per_tensor
        if hasattr(node.options, "asymmetricQuantizeInputs"):
            node.set_options(asymmetricQuantizeInputs=True)
    elif activations and activations[0].type is IntType.I16:
        version = row.int16
        if node.op in ("ADD", "SUB") and node.options:
            node.set_options(potScaleInt16=False)
    elif activations:
        scales_up = node.op == "MUL" and activations[0].scale * activations[1].scale >= activations[2].scale
        version = 3 if scales_up else row.int8
    node.version = max(node.version, version)
