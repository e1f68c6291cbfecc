"""Chooses the numbers with which a hard sigmoid, a hard-swish or a rescaled SiLU is built from integer kernels."""

import dataclasses

import numpy as np

from quantkit.model.arithmetic import QParams
from quantkit.model.graph import Graph, Unit
from quantkit.model.plan import ChannelGate, Plan, ScalarGate, UnitPlan

_WEIGHT_CODE = 64  # any would do; a large one makes the bias's step fine
_SIGMOID_REACH = 6.25  # beyond this, a sigmoid rounds to its first or last code of 8 bits


def with_gates(graph: Graph, plan: Plan) -> Plan:
    units = dict(plan.units)
    for unit in graph.units:
        own = units[unit.name]
        if own.inputs and (unit.hard_gate or own.gate_channel_scales is not None):
            units[unit.name] = dataclasses.replace(own, gate=_gate(unit, own))
    return dataclasses.replace(plan, units=units)


def _gate(unit: Unit, plan: UnitPlan) -> ScalarGate | ChannelGate:
    slope, shift = unit.hard_gate or (1, 0)
    reads = plan.inputs[0]
    reach = _SIGMOID_REACH * reads.type.bits / 8
    output = QParams.spanning(0, 1, reads.type) if unit.hard_gate else QParams.spanning(-reach, reach, reads.type)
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
