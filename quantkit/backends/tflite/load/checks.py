"""Refuses a damaged or hostile flatbuffer before it can cost time or memory."""

import math
from typing import Any

from quantkit.backends.tflite.program import Body, Program, Value

MAX_ELEMENTS = (1 << 31) - 1  # of one tensor: the kernels count them in 32 bits
MAX_RANK = 64
MAX_NESTING = 32  # of loops and branches


class Damage(Exception):
    """What is wrong with a file, as a clause."""


def check_size_when_unpacked(root: Any, file_size: int) -> None:
    """Tables and strings may be shared, so a small file can stand for a huge model."""
    left = 4 * file_size

    def spend(size: int) -> None:
        nonlocal left
        left -= size + 16
        if left < 0:
            raise Damage("it lists more than a file of its size can hold")

    for signature in map(root.SignatureDefs, range(root.SignatureDefsLength())):
        spend(len(signature.SignatureKey() or b""))
        for ports, count in (
            (signature.Inputs, signature.InputsLength()),
            (signature.Outputs, signature.OutputsLength()),
        ):
            for port in map(ports, range(count)):
                spend(len(port.Name() or b""))
    for item in map(root.Metadata, range(root.MetadataLength())):
        spend(len(item.Name() or b""))
    for code in map(root.OperatorCodes, range(root.OperatorCodesLength())):
        spend(len(code.CustomCode() or b""))
    for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
        spend(len(subgraph.Name() or b"") + subgraph.InputsLength() + subgraph.OutputsLength())
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            spend(len(tensor.Name() or b"") + tensor.ShapeLength() + 16 * tensor.VariantTensorsLength())
        for operator in map(subgraph.Operators, range(subgraph.OperatorsLength())):
            spend(operator.InputsLength() + operator.OutputsLength() + operator.IntermediatesLength())


def check_dims(value: Value) -> None:
    if len(value.dims) > MAX_RANK or min(value.dims, default=0) < 0 or len(value.shape or ()) != len(value.dims):
        raise Damage(f"the tensor {value.name!r} has no valid shape")
    if math.prod(value.dims) > MAX_ELEMENTS:
        raise Damage(f"the tensor {value.name!r} claims the shape {list(value.dims)}, over {MAX_ELEMENTS} numbers")


def check_program(program: Program) -> None:
    for body in program.bodies:
        _check_order(body)
    callees = [{callee for node in body.nodes for callee in node.callees} for body in program.bodies]
    if not set().union(*callees) <= set(range(len(callees))):
        raise Damage("a loop or a branch names a subgraph that is not there")
    level = set(range(len(callees)))
    for _ in range(MAX_NESTING + 1):
        level = set().union(*(callees[index] for index in level))
    if level:
        raise Damage(f"its loops and branches call themselves, or are nested more than {MAX_NESTING} deep")


def _check_order(body: Body) -> None:
    waiting = set(body.producers())
    for node in body.nodes:
        for value in node.operands:
            if value in waiting:
                raise Damage(f"the tensor {value.name!r} is read before it is written, as in a cycle")
        for value in node.outputs:
            if value not in waiting or value.data is not None:
                raise Damage(f"the tensor {value.name!r} is written twice")
            waiting.remove(value)
