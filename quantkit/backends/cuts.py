"""Shares the nodes of a graph of any format out among stages."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_Node = TypeVar("_Node", bound=Hashable)
_Value = TypeVar("_Value", bound=Hashable)


@dataclass(kw_only=True, eq=False)
class Cut(Generic[_Value]):
    fed: list[_Value] = field(default_factory=list)  # the model's inputs
    earlier: list[_Value] = field(default_factory=list)  # what earlier stages computed
    gives: dict[_Value, None] = field(default_factory=dict)


def cuts_of(
    nodes: Iterable[_Node],
    inputs: Collection[_Value],
    wanted: Sequence[Sequence[_Value]],
    *,
    operands: Callable[[_Node], Iterable[_Value]],
    results: Callable[[_Node], Iterable[_Value]],
    can_be_held: Callable[[_Value], bool],
) -> list[Cut[_Value]] | None:
    """Each stage computes what its tensors need and no earlier one has. What follows from constants is computed anew.

    The `nodes` are in running order. None if a cut would cross a value that cannot be held.
    """
    varying: dict[_Value, _Node | None] = dict.fromkeys(inputs)  # with their producers
    for node in nodes:
        if any(value in varying for value in operands(node)):
            varying |= dict.fromkeys(results(node), node)
    cuts: list[Cut[_Value]] = []
    computed_in: dict[_Node, Cut[_Value]] = {}
    for asked in wanted:
        cut = Cut[_Value]()
        cuts.append(cut)
        pending, met = list(asked), set[_Value]()
        while pending:
            value = pending.pop()
            if value in met or value not in varying:
                continue
            met.add(value)
            producer = varying[value]
            if producer is None:
                cut.fed.append(value)
            elif computed_in.setdefault(producer, cut) is cut:
                pending += operands(producer)
            elif can_be_held(value):
                cut.earlier.append(value)
                computed_in[producer].gives[value] = None
            else:
                return None
        cut.gives |= dict.fromkeys(value for value in asked if value not in (*cut.fed, *cut.earlier))
    return cuts
