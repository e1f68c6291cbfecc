"""The order of the rewrites."""

from quantkit.backends.tflite.names import Namer
from quantkit.backends.tflite.prepare import constants, fusion, prelu, qat, spelling, xnnpack
from quantkit.backends.tflite.prepare.duplicate_signatures import merge_duplicate_signatures
from quantkit.backends.tflite.prepare.editing import Editor, drop_dead_nodes
from quantkit.backends.tflite.program import Program

# These name tensors or operators by their place in the source, or the runtime that its float operators needed.
_STALE_METADATA = (b"min_runtime_version", b"OfflineMemoryAllocation", b"model_control_dependencies")


def prepare(program: Program, *, for_micro: bool) -> None:
    qat.refuse_if_quantized(program)
    merge_duplicate_signatures(program)
    program.metadata = [(name, data) for name, data in program.metadata if name not in _STALE_METADATA]
    unique = Namer.beside(program)
    constants.sink_into_bodies(program, unique)
    for body in (program.bodies[index] for index in program.reached()):
        Editor(body, unique).apply(qat.RULES)
    constants.fold(program)
    for body in (program.bodies[index] for index in program.reached()):
        qat.absorb_pairs(body)
        Editor(body, unique).apply(spelling.RULES)
        Editor(body, unique).apply(prelu.RULES)
        drop_dead_nodes(body)
        Editor(body, unique).apply(fusion.RULES)
        if not for_micro:
            Editor(body, unique).apply(xnnpack.RULES)
        drop_dead_nodes(body)
