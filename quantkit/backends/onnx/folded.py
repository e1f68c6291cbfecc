"""Remembers the nodes that a rewrite between layers took away, since a user's recipe may name them."""

from collections.abc import Iterable

import onnx_ir as ir

from quantkit.backends.onnx.ops import op_of
from quantkit.model.graph import Unit

_KEY = "folded"


def note_folded(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    units = (
        Unit(name=node.name or "", kind=op_of(node).kind, op=node.op_type, inputs=(), outputs=()) for node in nodes
    )
    model.graph.meta[_KEY] = (*folded_units(model), *units)


def folded_units(model: ir.Model) -> tuple[Unit, ...]:
    return tuple(model.graph.meta.get(_KEY, ()))
