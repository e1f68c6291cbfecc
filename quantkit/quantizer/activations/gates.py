"""Chooses the numbers with which a hard sigmoid or hard-swish is built from other integer kernels."""

import dataclasses

import numpy as np

from quantkit.model.arithmetic import QParams
from quantkit.model.graph import Graph, Unit
from quantkit.model.plan import ChannelGate, Plan, ScalarGate, UnitPlan

_WEIGHT_CODE = 64  # any would do; a large one makes the bias's step fine


def with_gates(graph: Graph, plan: Plan) -> Plan:
    units = dict(plan.units)
    for unit in graph.units:
        if unit.hard_gate and units[unit.name].inputs:
            units[unit.name] = dataclasses.replace(units[unit.name], gate=_gate(unit, units[unit.name]))
    return dataclasses.replace(plan, units=units)


def _gate(unit: Unit, plan: UnitPlan) -> ScalarGate | ChannelGate:
    assert unit.hard_gate
    slope, shift = unit.hard_gate
    reads = plan.inputs[0]
    output = QParams.spanning(0, 1, reads.type)
    if plan.gate_channel_scales is None:
        sloped = dataclasses.replace(reads, scale=float(np.float32(reads.scale * slope)))
        shift_qparams = QParams.spanning(shift, shift, reads.type)
        shift_code = shift_qparams.quantize(np.array(shift))
        return ScalarGate(sloped=sloped, shift=shift_qparams, shift_code=shift_code, output=output)
    weight_scales = (plan.gate_channel_scales * slope / _WEIGHT_CODE).astype(np.float32)
    bias_scales = weight_scales * np.float32(reads.scale)
    return ChannelGate(
        weight_codes=np.full(len(weight_scales), _WEIGHT_CODE, np.int8),
        weight_scales=weight_scales,
        bias_codes=np.minimum(np.rint(shift / bias_scales), 2**30).astype(np.int32),
        bias_scales=bias_scales,
        output=output,
    )
