"""PReLU fusion: finds a PRELU in any spelling, such as max(x, a * x) or relu(x) + a * (x - abs(x)) / 2.

Such steps keep a function of x linear on each side of zero, so it is known by its two slopes.
"""

from typing import NamedTuple

import numpy as np

from quantkit.backends.tflite.prepare.editing import Editor, Rule, constant_operand
from quantkit.backends.tflite.program import Node, Value, options
from quantkit.model.arithmetic import Array

_JOINS = {"ADD": (np.add, np.add), "SUB": (np.subtract, np.subtract), "MAXIMUM": (np.maximum, np.minimum)}
_LONGEST = 5  # steps from x, which bounds the search


class _Slopes(NamedTuple):
    source: Value
    above: Array
    below: Array


def _slopes(node: Node, editor: Editor, depth: int) -> _Slopes | None:
    if not depth or node.activation != "NONE":
        return None
    if node.op in ("RELU", "ABS"):
        source, above, below = _of_value(node.operands[0], editor, depth)
        if node.op == "ABS":
            return _Slopes(source, np.abs(above), -np.abs(below))
        return _Slopes(source, np.maximum(above, 0), np.minimum(below, 0))
    if node.op == "MUL":
        found = constant_operand(node)
        if not found:
            return None
        activation, gain = found
        source, above, below = _of_value(activation, editor, depth)
        return _Slopes(source, above * gain, below * gain)
    left, right = (_of_value(value, editor, depth) for value in node.operands)
    for_above, for_below = _JOINS[node.op]
    if left.source is not right.source:
        return None
    return _Slopes(left.source, for_above(left.above, right.above), for_below(left.below, right.below))


def _of_value(value: Value, editor: Editor, depth: int) -> _Slopes:
    producer = editor.private_producer(value, "RELU", "ABS", "MUL", *_JOINS)
    slopes = _slopes(producer, editor, depth - 1) if producer else None
    return slopes or _Slopes(value, np.ones(()), np.ones(()))


def fuse_prelu(node: Node, editor: Editor) -> list[Node] | None:
    slopes = _slopes(node, editor, _LONGEST) if node.outputs[0].is_float else None
    if not slopes or (slopes.above != 1).any() or slopes.source.shape != node.outputs[0].shape:
        return None
    source, _, below = slopes
    if (below == below.flat[0]).all():
        table = options("LeakyRelu", alpha=float(below.flat[0]))
        return [Node(op="LEAKY_RELU", inputs=[source], outputs=node.outputs, options=table)]
    return [Node(op="PRELU", inputs=[source, editor.constant(source, below.astype(np.float32))], outputs=node.outputs)]


RULES: dict[str, list[Rule]] = {op: [fuse_prelu] for op in _JOINS}
