"""Applies rules to a body in one sweep."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from quantkit.backends.tflite.names import Namer
from quantkit.backends.tflite.program import Body, Node, Value, options
from quantkit.model.arithmetic import Array
from quantkit.model.graph import Shape

# It returns the nodes that take this node's place, or None to leave it.
Rule = Callable[[Node, "Editor"], Sequence[Node] | None]

_SIDE_EFFECTS = frozenset({"CUSTOM", "IF", "WHILE"})


class Editor:
    def __init__(self, body: Body, unique: Namer) -> None:
        self._body = body
        self.unique = unique
        self._uses = body.uses()
        self._producers: dict[Value, Node] = {}
        self._gains: dict[Value, bytes] = {}

    def apply(self, rules: Mapping[str, Sequence[Rule]]) -> None:
        nodes: list[Node] = []
        for node in self._body.nodes:
            results = (rule(node, self) for rule in rules.get(node.op, ()))
            replacements = next((result for result in results if result is not None), [node])
            self._producers |= {value: new for new in replacements for value in new.outputs}
            nodes += replacements
        self._body.nodes = nodes

    def producer(self, value: Value | None, *ops: str) -> Node | None:
        node = self._producers.get(value) if value else None
        return node if node and node.op in ops else None

    def private_producer(self, value: Value | None, *ops: str) -> Node | None:
        """The producer of a float tensor that one operand alone reads, and that has no QAT qparams."""
        if value and value.is_float and self._uses[value] == 1 and not value.qat_qparams:
            return self.producer(value, *ops)
        return None

    def may_scale(self, weights: Value, gains: Array) -> bool:
        """Shared weights take one set of gains. Each further one would store them once more."""
        return self._uses[weights] <= 2 or self._gains.setdefault(weights, gains.tobytes()) == gains.tobytes()

    def take_over(self, producer: Node, node: Node) -> list[Node]:
        """Lets the producer write what `node` wrote, which then goes."""
        producer.outputs = node.outputs
        self._producers[node.outputs[0]] = producer
        return []

    def constant(self, near: Value, data: Array) -> Value:
        return Value.constant(self.unique(f"{near.name}/constant"), data)

    def reshape(self, source: Value, result: Value, shape: Shape) -> Node:
        sizes = np.array([-1 if size is None else size for size in shape], np.int32)
        return Node(op="RESHAPE", inputs=[source, self.constant(result, sizes)], outputs=[result])


def binary(op: str, left: Value, right: Value, result: Value, activation: int = 0) -> Node:
    table = options(op.title(), fusedActivationFunction=activation)
    return Node(op=op, inputs=[left, right], outputs=[result], options=table)


def constant_operand(node: Node) -> tuple[Value, Array] | None:
    """The activation and the numbers of a float operator of two inputs, of which just one is constant."""
    if len(node.operands) == 2:
        for activation, constant in (node.operands, reversed(node.operands)):
            if activation.data is None and constant.floats is not None:
                return activation, constant.floats
    return None


def drop_dead_nodes(body: Body, *, keep_effects: bool = True) -> None:
    needed = set(body.outputs)
    kept = []
    for node in reversed(body.nodes):
        has_effect = not node.outputs or (keep_effects and (node.op in _SIDE_EFFECTS or "STABLEHLO" in node.op))
        if has_effect or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.operands)
    body.nodes = kept[::-1]
