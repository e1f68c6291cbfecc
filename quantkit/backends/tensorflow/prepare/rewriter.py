"""Applies local rules to each node once, in running order."""

from collections.abc import Callable, Sequence

from quantkit.backends.tensorflow.flow import Builder, Flow, Node
from quantkit.backends.tensorflow.ops import guarded_nodes
from quantkit.backends.tensorflow.shapes import infer_shapes
from quantkit.model.arithmetic import Array


class Rewriter:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.uses = flow.uses()
        self.shapes = infer_shapes(flow)
        self.fixed = guarded_nodes(flow) | set(flow.roots)
        self._gains: dict[str, bytes] = {}

    def sole(self, tensor: str, *ops: str) -> Node | None:
        """The producer of a tensor with one reader, if it may be changed and, given `ops`, is one of them."""
        node = self.flow.producer(tensor)
        free = node.name == tensor and self.uses[tensor] <= 1 and node.name not in self.fixed
        return node if free and (not ops or node.op in ops) else None

    def may_scale(self, weights: str, gains: Array) -> bool:
        """Shared weights take one set of gains. Each further one would store them once more."""
        return self.uses[weights] <= 2 or self._gains.setdefault(weights, gains.tobytes()) == gains.tobytes()

    def rank(self, tensor: str) -> int | None:
        shape = self.shapes.get(tensor)
        return None if shape is None else len(shape)

    def builder(self, node: Node) -> Builder:
        return Builder(self.flow, node.name)

    def set_constant(self, node: Node, position: int, value: Array) -> Node:
        """Other readers keep the old constant."""
        node.inputs[position] = self.builder(node).constant(value)
        return self.flow.nodes[node.inputs[position]]

    def reshaped(self, node: Node) -> None:
        """For a node whose output no longer has the shape that it had."""
        node.attrs.pop("_output_shapes", None)
        self.shapes.pop(node.name, None)


# Returns the tensor that the node's readers take in its place. It may also change the node and return None.
Rule = Callable[[Rewriter, Node], str | None]


def rewrite(flow: Flow, rules: Sequence[Rule]) -> None:
    rewriter = Rewriter(flow)
    moved: dict[str, str] = {}
    for node in list(flow.nodes.values()):
        node.inputs = [moved.get(tensor, tensor) for tensor in node.inputs]
        if node.name in rewriter.fixed:
            continue
        shape = rewriter.shapes.get(node.name)
        readers = rewriter.uses[node.name]
        for rule in rules:
            replacement = rule(rewriter, node)
            if replacement:
                moved[node.name] = replacement
                # Counting too many readers only stops a rule. An input of the node itself loses that one reader.
                rewriter.uses[replacement] += readers - 1 if replacement in node.inputs else readers
                rewriter.shapes[replacement] = shape
                break
    flow.prune()
