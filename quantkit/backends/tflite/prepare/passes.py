"""The order of the rewrites."""

from collections.abc import Mapping, Sequence

from quantkit.backends.tflite.names import Namer
from quantkit.backends.tflite.prepare import (
    batch_norms,
    constants,
    fusion,
    lstm,
    micro_spelling,
    prelu,
    qat,
    spelling,
    upsampling,
    xnnpack,
)
from quantkit.backends.tflite.prepare.duplicate_signatures import merge_duplicate_signatures
from quantkit.backends.tflite.prepare.editing import Editor, Rule, drop_dead_nodes
from quantkit.backends.tflite.program import Body, Program
from quantkit.model.rewrites import Rewrites

_STALE_METADATA = (
    *(b"OfflineMemoryAllocation", b"model_control_dependencies"),  # they name tensors or operators by their places
    *(b"min_runtime_version", b"CONVERSION_METADATA"),  # what the float operators needed, and how they were made
    b"reduced_precision_support",  # it lets a delegate run the model in float16
)


def prepare(program: Program, *, for_micro: bool, rewrites: Rewrites, integer_only: bool = False) -> None:
    qat.refuse_if_quantized(program)
    merge_duplicate_signatures(program)
    program.metadata = [(name, data) for name, data in program.metadata if name not in _STALE_METADATA]
    unique = Namer.beside(program)

    def apply(rules: Mapping[str, Sequence[Rule]], body: Body) -> None:
        Editor(body, unique).apply({op: rewrites.among(own) for op, own in rules.items()})

    rewrites.apply(constants.sink_into_bodies, program, unique)
    for body in (program.bodies[index] for index in program.reached()):
        Editor(body, unique).apply(qat.RULES)
    if for_micro and _has_fixed_inputs(program):
        rewrites.apply(micro_spelling.shapes_to_constants, program)
        rewrites.apply(constants.fold_for_micro, program)
        rewrites.apply(micro_spelling.indices_to_int32, program)
    else:
        rewrites.apply(constants.fold, program)
    for body in (program.bodies[index] for index in program.reached()):
        qat.absorb_pairs(body)
        apply(spelling.RULES, body)
        apply(prelu.RULES, body)
        if for_micro or integer_only:  # elsewhere the hybrid kernel takes it as it is, with fewer weights
            apply(lstm.RULES, body)
        drop_dead_nodes(body)
        apply(fusion.RULES, body)
        apply(batch_norms.INTO_READERS, body)
        drop_dead_nodes(body)
        apply(batch_norms.INTO_LAYERS, body)
        if not for_micro:
            apply(xnnpack.RULES, body)
            if not integer_only:  # an NPU may lack DEPTH_TO_SPACE, and it has no 16-bit kernel
                apply(upsampling.RULES, body)
        elif _has_fixed_inputs(program):
            apply(micro_spelling.RULES, body)
        drop_dead_nodes(body)


def _has_fixed_inputs(program: Program) -> bool:
    return not any(None in (value.shape or ()) for value in program.bodies[0].inputs)
