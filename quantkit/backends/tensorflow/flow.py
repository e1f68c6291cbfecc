"""A TensorFlow graph that is cheap to edit: NodeDefs by name, with constants as arrays."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np

from quantkit.backends.tensorflow.library import require
from quantkit.errors import ModelError
from quantkit.model.arithmetic import Array

tf = require()
_op_registry = require("tensorflow.python.framework.op_def_registry")


@cache
def op_definition(op: str) -> Any:
    definition = _op_registry.get(op)
    if definition is None:
        raise ModelError(
            f"This TensorFlow has no operator {op!r}. Pass its library: quantkit.load(path, custom_ops=[...])."
        )
    return definition


def node_of(tensor: str) -> str:
    return tensor.partition(":")[0]


def output_index(tensor: str) -> int:
    return int(tensor.partition(":")[2] or 0)


def tensor_name(node: str, index: int) -> str:
    """A node's first output goes by the node's own name."""
    return f"{node}:{index}" if index else node


def attribute(value: object) -> Any:
    proto = tf.compat.v1.AttrValue
    match value:
        case proto():
            return value
        case bool():
            return proto(b=value)
        case int():
            return proto(i=value)
        case float():
            return proto(f=value)
        case str() | bytes():
            return proto(s=value.encode() if isinstance(value, str) else value)
        case tf.DType():
            return proto(type=value.as_datatype_enum)
        case tf.TensorShape():
            return proto(shape=value.as_proto())
        case list() | tuple():
            listed = proto(list={})
            for item in map(attribute, value):
                kind = item.WhichOneof("value")
                getattr(listed.list, kind).append(getattr(item, kind))
            return listed
    raise TypeError(f"not an attribute: {value!r}")


def _plain(kind: str, value: Any) -> Any:
    if kind == "list":
        return [_plain(column.name, item) for column, items in value.ListFields() for item in items]
    if kind == "type":
        return tf.as_dtype(value)
    return value.decode(errors="replace") if kind == "s" else value


@dataclass(kw_only=True, eq=False)
class Node:
    name: str
    op: str
    inputs: list[str] = field(default_factory=list)
    controls: list[str] = field(default_factory=list)  # nodes that must run first
    attrs: dict[str, Any] = field(default_factory=dict)  # AttrValues, which are replaced and never changed
    value: Array | None = None  # of a numeric constant
    trained_scale: Array | None = None  # broadcasts against `value`: its symmetric QAT scales
    group: str | None = None  # the function that an emitter wants it in

    @classmethod
    def constant(cls, name: str, value: Array) -> Self:
        return cls(name=name, op="Const", attrs={"dtype": attribute(tf.as_dtype(value.dtype))}, value=value)

    def __getitem__(self, name: str) -> Any:
        """An attribute as a Python value: the node's own, else the operator's default, else None."""
        defaults = (row.default_value for row in op_definition(self.op).attr if row.name == name)
        found = self.attrs[name] if name in self.attrs else next(defaults, None)
        kind = None if found is None else found.WhichOneof("value")
        return _plain(kind, getattr(found, kind)) if kind else None

    def set(self, **attrs: object) -> None:
        self.attrs.update({name: attribute(value) for name, value in attrs.items()})

    def copy(self) -> Self:
        return replace(self, inputs=list(self.inputs), controls=list(self.controls), attrs=dict(self.attrs))

    @property
    def sources(self) -> list[str]:
        return [*map(node_of, self.inputs), *self.controls]

    @property
    def stateful(self) -> bool:
        definition = op_definition(self.op)
        return bool(definition.is_stateful) or any(argument.is_ref for argument in definition.input_arg)

    @property
    def functions(self) -> list[str]:
        return [f.name for value in self.attrs.values() for f in (value.func, *value.list.func) if f.name]

    def output_slots(self) -> list[tuple[str, Any]]:
        """Each output's name inside a FunctionDef, without the node's, and its type."""
        slots = []
        for argument in op_definition(self.op).output_arg:
            if argument.type_list_attr:
                types = self[argument.type_list_attr] or []
            else:
                dtype = self[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type)
                types = [dtype] * (self[argument.number_attr] if argument.number_attr else 1)
            slots += [(f"{argument.name}:{index}", dtype) for index, dtype in enumerate(types)]
        return slots

    def write(self, proto: Any, inputs: Sequence[str]) -> None:
        proto.name, proto.op = self.name, self.op
        proto.input.extend([*inputs, *(f"^{name}" for name in self.controls)])
        for name, value in self.attrs.items():
            proto.attr[name].CopyFrom(value)
        if self.value is not None:
            tensor = proto.attr["value"].tensor
            tensor.dtype = self.attrs["dtype"].type
            tensor.tensor_shape.CopyFrom(tf.TensorShape(self.value.shape).as_proto())
            tensor.tensor_content = self.value.tobytes()


@dataclass(kw_only=True, eq=False)
class Flow:
    nodes: dict[str, Node] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)  # nodes that stay, under their names
    library: dict[str, Any] = field(default_factory=dict)  # FunctionDefs, which are never changed
    versions: Any = None
    _suffixes: Counter[str] = field(default_factory=Counter)

    def copy(self) -> "Flow":
        nodes = {name: node.copy() for name, node in self.nodes.items()}
        return Flow(nodes=nodes, roots=list(self.roots), library=dict(self.library), versions=self.versions)

    def add(self, node: Node) -> str:
        """Adds the node under its name, or a numbered one if that is taken."""
        wanted = node.name
        while node.name in self.nodes:
            self._suffixes[wanted] += 1
            node.name = f"{wanted}_{self._suffixes[wanted]}"
        self.nodes[node.name] = node
        return node.name

    def producer(self, tensor: str) -> Node:
        return self.nodes[node_of(tensor)]

    def value(self, tensor: str) -> Array | None:
        return self.producer(tensor).value

    def dtype(self, tensor: str) -> Any:
        return self.producer(tensor).output_slots()[output_index(tensor)][1]

    def uses(self) -> Counter[str]:
        return Counter(tensor for node in self.nodes.values() for tensor in (*node.inputs, *node.controls))

    def redirect(self, moved: Mapping[str, str]) -> None:
        for node in self.nodes.values():
            node.inputs = [moved.get(tensor, tensor) for tensor in node.inputs]

    def ancestry(self, roots: Iterable[str]) -> list[Node]:
        """The roots and all that they need, in running order. Only a TensorFlow 1 loop may point backwards."""
        done: dict[str, Node] = {}
        entered = set()
        later = list(roots)[::-1]
        while later:
            pending = [(later.pop(), False)]
            while pending:
                name, ready = pending.pop()
                if ready:
                    done[name] = self.nodes[name]
                elif name not in done:
                    if name in entered or name not in self.nodes:
                        fault = "depends on itself" if name in entered else "is read but does not exist"
                        raise ModelError(f"The graph is damaged: the node {name!r} {fault}. Export it again.")
                    entered.add(name)
                    pending.append((name, True))
                    for source in reversed(self.nodes[name].sources):
                        if source in self.nodes and self.nodes[source].op.endswith("NextIteration"):
                            later.append(source)
                        else:
                            pending.append((source, False))
        return list(done.values())

    def prune(self) -> None:
        """Drops what no root needs, and sorts the rest into running order."""
        self.nodes = {node.name: node for node in self.ancestry(self.roots)}

    def graph_def(self, nodes: Iterable[Node] | None = None) -> Any:
        proto = tf.compat.v1.GraphDef(versions=self.versions)
        called = []
        for node in self.nodes.values() if nodes is None else nodes:
            node.write(proto.node.add(), node.inputs)
            called += node.functions
        proto.library.function.extend(self.reachable_functions(called))
        return proto

    def reachable_functions(self, names: Iterable[str]) -> list[Any]:
        found = {}
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in self.library and name not in found:
                found[name] = self.library[name]
                for proto in found[name].node_def:
                    pending += [proto.op, *Node(name=proto.name, op=proto.op, attrs=dict(proto.attr)).functions]
        return [found[name] for name in sorted(found)]


Operand = str | Array | np.generic


@dataclass(frozen=True)
class Builder:
    """Adds nodes under one name scope. Type attributes follow from the inputs, and arrays become constants."""

    flow: Flow
    scope: str
    group: str | None = None

    def constant(self, value: Array | np.generic, label: str = "constant") -> str:
        return self.flow.add(Node.constant(f"{self.scope}/{label}", np.asarray(value)))

    def __call__(self, op: str, *operands: Operand | list[Operand], **attrs: object) -> str:
        node = Node(name=f"{self.scope}/{op.lstrip('_')}", op=op, group=self.group)
        for argument, operand in zip(op_definition(op).input_arg, operands, strict=True):
            listed = operand if isinstance(operand, list) else [operand]
            tensors = [item if isinstance(item, str) else self.constant(item, argument.name) for item in listed]
            node.inputs += tensors
            if argument.type_list_attr:
                node.set(**{argument.type_list_attr: [self.flow.dtype(tensor) for tensor in tensors]})
            if argument.type_attr:
                node.set(**{argument.type_attr: self.flow.dtype(tensors[0])})
            if argument.number_attr:
                node.set(**{argument.number_attr: len(tensors)})
        node.set(**attrs)
        return self.flow.add(node)

    def cast(self, tensor: str, dtype: Any) -> str:
        return tensor if self.flow.dtype(tensor) == dtype else self("Cast", tensor, DstT=tf.as_dtype(dtype))

    def reshape_tail(self, tensor: str, like: str, kept: Sequence[int | None], tail: Sequence[int]) -> str:
        """Reshapes to the leading axes of `like`, whose known sizes are `kept`, followed by `tail`."""
        if list(kept).count(None) <= 1:
            return self("Reshape", tensor, ints([*(-1 if size is None else size for size in kept), *tail]))
        leading = self("Slice", self("Shape", like), ints([0]), ints([len(kept)]))
        return self("Reshape", tensor, self("ConcatV2", [leading, ints(tail)], ints(0)))


def ints(values: object) -> Array:
    return np.array(values, np.int32)
