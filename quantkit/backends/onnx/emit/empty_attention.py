"""Lets fused attention take a batch or a length of zero, as the operators that it replaced did."""

import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import LAST_AXIS, Builder


def guard_attention(builder: Builder) -> None:
    """ONNX Runtime's Attention refuses an empty operand, so where sizes are open it moves into a branch of an If."""
    for node in list(builder.model.graph.all_nodes()):
        is_plain = node.op_identifier()[:2] == ("", "Attention") and len(node.outputs) == 1 and not any(node.inputs[4:])
        shapes = [value.shape for value in node.inputs[:2] if value]
        if is_plain and not all(shape is not None and shape.is_static() for shape in shapes):
            _guard(builder, node)


def _guard(builder: Builder, node: ir.Node) -> None:
    scope, result = node.graph, node.outputs[0]
    assert scope is not None
    builder.node = node
    fewest = builder.op("Min", builder.op("Size", node.inputs[0]), builder.op("Size", node.inputs[1]))
    has_values = builder.op("Cast", fewest, to=ir.DataType.BOOL)
    zeros = _zeros(builder, node)
    guarded = ir.Value(name=result.name, type=result.type, shape=result.shape, doc_string=result.doc_string)
    result.replace_all_uses_with(guarded, replace_graph_outputs=True)
    result.name, result.shape = builder.fresh(), None
    choice = ir.node("If", [has_values], outputs=[guarded], name=builder.fresh())
    node.append(choice)
    for attribute, nodes in (("then_branch", [node]), ("else_branch", zeros)):
        scope.remove(nodes)
        nodes[-1].outputs[0].type = guarded.type
        body = ir.Graph([], nodes[-1].outputs, nodes=nodes, name=builder.fresh())
        choice.attributes.add(ir.AttrGraph(attribute, body))


def _zeros(builder: Builder, node: ir.Node) -> list[ir.Node]:
    """The nodes that give the answer where there is no query, or no key to attend to."""
    queries, _, values = node.inputs[:3]
    steps = [builder.op("Shape", queries, end=-1), builder.op("Shape", values)]
    steps.append(builder.op("Gather", steps[-1], LAST_AXIS))
    sharing = node.attributes.get_int("q_num_heads", 1) // node.attributes.get_int("kv_num_heads", 1)
    steps.append(builder.op("Mul", steps[-1], np.int64(sharing)))  # where the heads lie side by side in the last axis
    steps.append(builder.op("Concat", steps[0], steps[-1], axis=0))
    steps.append(builder.op("ConstantOfShape", steps[-1]))
    steps.append(builder.op("CastLike", steps[-1], queries))
    return list(filter(None, (value.producer() for value in steps)))
