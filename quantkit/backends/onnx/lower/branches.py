"""Writes an If or a Scan from functions that add the nodes of its bodies."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from quantkit.backends.onnx.prepare.editor import Editor

Branch = Callable[[], Sequence[ir.Value]]


def choose(editor: Editor, condition: ir.Value, then: Branch, otherwise: Branch, dtype: ir.DataType) -> list[ir.Value]:
    """The outputs of the If, which all have `dtype`. A branch computes each output that it returns."""
    bodies = {"then_branch": _body(editor, then, dtype), "else_branch": _body(editor, otherwise, dtype)}
    return list(editor.add_node("If", [condition], bodies, outputs=len(bodies["then_branch"].outputs)).outputs)


def for_each_row(editor: Editor, step: Callable[..., ir.Value], *batches: ir.Value) -> ir.Value:
    """Stacks the float matrices that `step` makes of each row of some tensors. The batch must not be empty."""
    kinds = [batch.type or ir.TensorType(ir.DataType.FLOAT) for batch in batches]
    rows = [ir.Value(name=editor.names.for_value(f"{editor.cursor.name}/row"), type=kind) for kind in kinds]
    body = _body(editor, lambda: [step(*rows)], ir.DataType.FLOAT, rows)
    body.outputs[0].shape = ir.Shape([None, None])  # ONNX Runtime wants its rank
    return editor.add("Scan", *batches, body=body, num_scan_inputs=len(batches))


def _body(editor: Editor, branch: Branch, dtype: ir.DataType, inputs: Sequence[ir.Value] = ()) -> ir.Graph:
    """The editor adds nodes in front of its cursor, so a stand-in for the cursor draws them into the body."""
    cursor = editor.cursor
    editor.cursor = stand_in = ir.node(cursor.op_type, [], num_outputs=0, name=cursor.name)
    body = ir.Graph(inputs, [], nodes=[stand_in], name=editor.names.for_node(f"{cursor.name}/branch"))
    body.outputs.extend(branch())
    for output in body.outputs:
        output.type, output.shape = ir.TensorType(dtype), None
    body.remove(stand_in)
    editor.cursor = cursor
    return body
