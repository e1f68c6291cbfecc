"""Writes DepthToSpace and SpaceToDepth on codes as transposes. Older releases of ONNX Runtime have them in float only.

In channels-last order, they copy whole runs.
"""

import onnx_ir as ir

from quantkit.backends.onnx.emit.builder import Builder
from quantkit.backends.onnx.emit.cells import channels_first, channels_last, ints, reshaped

BLOCK_MOVES = frozenset({"DepthToSpace", "SpaceToDepth"})


def move_blocks(builder: Builder, codes: ir.Value) -> ir.Value:
    node = builder.node
    side = node.attributes.get_int("blocksize", 1)
    cells = channels_last(builder, codes, 2)
    shape = builder.op("Shape", cells)
    batch, height, width, channels = (builder.op("Gather", shape, ints(axis)) for axis in range(4))

    def scaled(op: str, size: ir.Value, factor: int) -> ir.Value:
        return builder.op(op, size, ints(factor))

    def spelt(*sizes: ir.Value | int) -> ir.Value:
        return builder.op("Concat", batch, *(ints(size) if isinstance(size, int) else size for size in sizes), axis=0)

    def cut(value: ir.Value, *sizes: ir.Value | int) -> ir.Value:
        return builder.op("Reshape", value, spelt(*sizes))

    if node.op_type == "SpaceToDepth":
        rows, columns = scaled("Div", height, side), scaled("Div", width, side)
        runs = cut(cells, rows, side, columns, scaled("Mul", channels, side))
        depth = scaled("Mul", channels, side * side)
    else:
        rows, columns = scaled("Mul", height, side), scaled("Mul", width, side)
        depth = scaled("Div", channels, side * side)
        if node.attributes.get_string("mode", "DCR") == "CRD":
            cells = builder.op("Transpose", cut(cells, height, width, depth, side * side), perm=[0, 1, 2, 4, 3])
        runs = cut(cells, height, width, side, scaled("Div", channels, side))
    moved = builder.op("Transpose", runs, perm=[0, 1, 3, 2, 4], name=node.name)
    return channels_first(builder, reshaped(builder, moved, spelt(rows, columns, depth), 2), 2)
