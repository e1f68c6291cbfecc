"""Fixes the batch size of a model with recurrent layers. TFLite keeps a loop's results in one tensor of known rows."""

from quantkit.backends.tensorflow.flow import Builder, Flow, Node, node_of, tf
from quantkit.backends.tensorflow.program import Program
from quantkit.backends.tensorflow.shapes import infer_shapes

_LOOPS = ("While", "StatelessWhile")
_ELEMENT_SHAPE = {"TensorListReserve": 0, "TensorListFromTensor": 1, "TensorListStack": 1}  # its place among the inputs


def fix_batch_size(program: Program) -> list[str]:
    """Sets it to 1 in each signature that has a list. Returns the inputs that it changed."""
    flow = program.flow
    fixed = []
    for entry in program.entries.values():
        if any(node.op in _ELEMENT_SHAPE for node in flow.ancestry(entry.outputs.values())):
            fixed += [port for port, name in entry.inputs.items() if _fix_input(flow.nodes[name])]
    for loop in [node for node in flow.nodes.values() if node.op in _LOOPS]:
        _fix_lists(flow, loop)
    flow.prune()
    return list(dict.fromkeys(fixed))


def _fix_input(node: Node) -> bool:
    shape = tf.TensorShape(node["shape"])
    if not shape.rank or shape[0] is not None:
        return False
    node.set(shape=tf.TensorShape([1, *shape[1:]]))
    node.attrs.pop("_output_shapes", None)
    return True


def _fix_lists(flow: Flow, loop: Node) -> None:
    """Tracing left the rows open in each state and list. There are as many as in each step that the loop reads.

    That is not always the batch size: TimeDistributed folds its steps into the rows.
    """
    shapes = infer_shapes(flow)
    lists = [node for node in map(flow.producer, loop.inputs) if node.op in _ELEMENT_SHAPE]
    read = [shapes[node.inputs[0]] or () for node in lists if node.op == "TensorListFromTensor"]
    counts = {shape[1] for shape in read if len(shape) > 1} - {None}
    if len(counts) != 1:
        return
    (rows,) = counts
    states = list(map(tf.TensorShape, loop["output_shapes"] or ()))
    for place, (state, start) in enumerate(zip(states, map(shapes.get, loop.inputs), strict=False)):
        if state.rank and start and start[0] == rows:
            states[place] = tf.TensorShape([rows, *state[1:]]) if state[0] is None else state
    loop.set(output_shapes=states)
    lists += [
        node for node in flow.nodes.values() if node.op == "TensorListStack" and node_of(node.inputs[0]) == loop.name
    ]
    for node in lists:
        place = _ELEMENT_SHAPE[node.op]
        sizes = flow.value(node.inputs[place])
        if sizes is not None and sizes.ndim == 1 and sizes.size and sizes[0] < 0:
            sizes = sizes.copy()
            sizes[0] = rows
            node.inputs[place] = Builder(flow, node.name).constant(sizes, "element_shape")
    flow.prune()
