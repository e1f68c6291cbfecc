"""Reads the heads, sizes and cache of a standard Attention."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.backends.onnx.prepare.caches import OWNS_CACHE
from quantkit.backends.onnx.prepare.editor import made_by
from quantkit.backends.onnx.prepare.sizes import Size, sizes, static

_KNOWN_ATTRIBUTES = frozenset({"scale", "q_num_heads", "kv_num_heads"})


@dataclass(frozen=True)
class Attention:
    node: ir.Node
    is_flat: bool  # its operands are [batch, tokens, width], and not [batch, heads, tokens, width of a head]
    heads: Size
    key_heads: Size
    key_width: int  # of a head
    value_width: int
    lengths: tuple[Size, ...]  # of the batch, the queries and the keys

    @property
    def scale(self) -> float:
        return self.node.attributes.get_float("scale") or 1 / math.sqrt(self.key_width)

    @property
    def cache(self) -> tuple[ir.Value | None, ...]:
        """The earlier keys and values, or nothing."""
        return tuple(self.node.inputs[4:]) if OWNS_CACHE in self.node.meta else ()

    @property
    def fits_the_kernel(self) -> bool:
        same_widths = self.is_flat or self.key_width == self.value_width
        return isinstance(self.heads, int) and self.heads == self.key_heads and same_widths


def read_attention(node: ir.Node) -> Attention | None:
    """None for other operators, and for a source's Attention that has a cache of its own or special attributes."""
    has_its_own_cache = OWNS_CACHE not in node.meta and (len(node.outputs) > 1 or any(node.inputs[4:]))
    if (node.domain, node.op_type) != ("", "Attention") or has_its_own_cache:
        return None
    is_special = any(each.value for name, each in node.attributes.items() if name not in _KNOWN_ATTRIBUTES)
    query, key, value = (sizes(each) or () for each in node.inputs[:3])
    if is_special or node.outputs[0].dtype != ir.DataType.FLOAT or {len(query), len(key), len(value)} not in ({3}, {4}):
        return None
    widths = static([key[-1], value[-1]])
    if not widths:
        return None
    lengths = (query[0], query[-2], key[-2])
    if len(query) == 4:
        return Attention(node, False, query[1], key[1], widths[0], widths[1], lengths)
    heads, key_heads = (node.attributes.get_int(f"{side}_num_heads", 1) for side in ("q", "kv"))
    return Attention(node, True, heads, key_heads, widths[0] // key_heads, widths[1] // key_heads, lengths)


def reads_a_grouped_cache(model: ir.Model) -> bool:
    """A decoder whose heads share keys. Only the standard operator reads those in place."""
    for attention in filter(None, map(read_attention, model.graph.all_nodes())):
        joined = made_by(attention.node.inputs[1], "Concat")
        parts = attention.cache or (joined.inputs if joined else attention.node.inputs[1:2])
        if attention.heads != attention.key_heads and any(part and part.is_graph_input() for part in parts):
            return True
    return False


def all_own_their_caches(model: ir.Model) -> bool:
    """Then no standard Attention of the result meets a query that sees no key."""
    return all(OWNS_CACHE in node.meta for node in model.graph.all_nodes() if node.op_type == "Attention")
