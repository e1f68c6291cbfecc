"""Cuts a prepared program into stages. Each is a small program of its own, which a plan is written into as into any."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from quantkit.backends.cuts import Cut, cuts_of
from quantkit.backends.tflite.emit.units import emit
from quantkit.backends.tflite.lift.units import Lifted
from quantkit.backends.tflite.load.model_file import ModelFile
from quantkit.backends.tflite.program import Entry, Node, Program, Value
from quantkit.backends.tflite.runtimes.seeding import draws_numbers
from quantkit.backends.tflite.runtimes.session import has_state, open_session
from quantkit.backends.tflite.schema import DTYPES
from quantkit.model.backend import Stage, StageRun
from quantkit.model.plan import Plan
from quantkit.model.signature import Sample
from quantkit.model.workload import Outputs


@dataclass(frozen=True, eq=False)
class _Stage:
    lifted: Lifted
    cut: Cut[Value]

    @property
    def reads(self) -> frozenset[str]:
        return frozenset(value.name for value in self.cut.earlier)

    @contextmanager
    def open(self, plan: Plan | None) -> Iterator[StageRun]:
        program = self.lifted.program
        ports = {program.bodies[0].inputs[place]: port for port, place in program.entries[0].inputs.items()}

        def at_hand(call: Sample, held: Outputs) -> Outputs:
            return {**{value.name: call.feeds[ports[value]] for value in self.cut.fed}, **held}

        if not self.cut.gives:
            yield at_hand
            return
        plan = replace(plan, ports={}, parted={}, pixel_layers={}) if plan else Plan(units={})
        piece = emit(replace(self.lifted, program=self._piece()), plan)
        with open_session(ModelFile.of(piece, scratch=True)) as session:

            def run(call: Sample, held: Outputs) -> Outputs:
                known = at_hand(call, held)
                return {**known, **session.run(replace(call, feeds=known))}

            yield run

    def _piece(self) -> Program:
        """Its ports have the names of their tensors."""
        body = self.lifted.program.bodies[0]
        inputs, outputs = [*self.cut.fed, *self.cut.earlier], list(self.cut.gives)
        needed, nodes = set(outputs), list[Node]()
        for node in reversed(body.nodes):
            if needed.intersection(node.outputs).difference(inputs):
                nodes.append(node)
                needed.update(node.operands)
        takes, gives = ({value.name: place for place, value in enumerate(side)} for side in (inputs, outputs))
        entry = Entry(name="stage", body=0, inputs=takes, outputs=gives)
        return Program(bodies=[replace(body, inputs=inputs, outputs=outputs, nodes=nodes[::-1])], entries=[entry])


def cut(lifted: Lifted, wanted: Sequence[Collection[str]]) -> Sequence[Stage] | None:
    """None for a program with several signatures, loops, a state or random numbers."""
    program = lifted.program
    if len(program.bodies) > 1 or len(program.entries) > 1 or has_state(program) or draws_numbers(program):
        return None
    body = program.bodies[0]
    values = {value.name: value for value in (*body.inputs, *body.producers())}
    if not all(name in values for names in wanted for name in names):
        return None
    cuts = cuts_of(
        body.nodes,
        body.inputs,
        [[values[name] for name in sorted(names)] for names in wanted],
        operands=lambda node: node.operands,
        results=lambda node: node.outputs,
        can_be_held=lambda value: value.type in DTYPES and value.shape is not None,
    )
    return None if cuts is None else [_Stage(lifted, each) for each in cuts]
