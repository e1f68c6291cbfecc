"""Finds how each unit of a joint graph runs, from all the files and branches that hold it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantkit.backends.onnx.runtimes.artifact import OnnxArtifact
from quantkit.backends.onnx.several import joint, merged
from quantkit.backends.onnx.several.joint import WITH_CACHE, JointGraph, Part, View
from quantkit.model.backend import Execution, Inspection, StoredFloats
from quantkit.model.graph import Graph, Mode
from quantkit.model.signature import Sample
from quantkit.model.work import Work


def inspect_files(files: Mapping[str, OnnxArtifact], graph: Graph, calls: Sequence[tuple[Part, Sample]]) -> Inspection:
    if not isinstance(graph, JointGraph):  # of a lone float file that was not taken apart
        (file,) = files.values()
        return file.inspect(graph, calls[0][1] if calls else None)
    executions: dict[str, list[Execution]] = defaultdict(list)
    floats: list[StoredFloats] = []
    inspections = []
    for key, file in files.items():
        views = {part: view for part, view in graph.views.items() if part.file == key}
        names = {_inner(part) + own: name for part, view in views.items() for own, name in view.units.items()}
        samples: list[Sample | None] = [call for part, call in calls if part.file == key]
        file, own_graph = _with_distinct_names(file, views)
        for sample in samples or [None]:
            inspections.append(file.inspect(own_graph, sample))
            for own, execution in inspections[-1].units.items():
                if own in names:
                    executions[names[own]].append(execution)
        prefix = Part(key).prefix(files)
        floats += [
            replace(each, name=prefix + each.name, reader=names.get(each.reader, "")) for each in inspections[-1].floats
        ]
    seconds: Counter[str] = Counter()
    for inspection in inspections:
        seconds.update(inspection.seconds_by_operator)
    works = [inspection.work for inspection in inspections if inspection.work]
    return Inspection(
        units={name: _as_one(found) for name, found in executions.items()},
        seconds_by_operator=dict(seconds),
        floats=floats,
        work=sum(works, Work()) if works else None,
        stand_in=inspections[0].stand_in,
        warnings=list(dict.fromkeys(warning for inspection in inspections for warning in inspection.warnings)),
    )


def _inner(part: Part) -> str:
    return WITH_CACHE if part.flag else ""


def _with_distinct_names(file: OnnxArtifact, views: Mapping[Part, View]) -> tuple[OnnxArtifact, Graph]:
    """The file, and all its units. The two branches of a merged decoder may use the same names."""
    graphs = [joint.with_prefix(view.graph, _inner(part)) for part, view in views.items()]
    if len(graphs) == 1:
        return file, graphs[0]
    if merged.switch_of(file.model):
        file = file.with_model(merged.with_prefix(file.model, True, WITH_CACHE))
    units = tuple(unit for graph in graphs for unit in graph.units)
    tensors = {name: tensor for graph in graphs for name, tensor in graph.tensors.items()}
    return file, Graph(units=units, tensors=tensors, inputs=(), outputs=())


def _as_one(executions: Sequence[Execution]) -> Execution:
    """A unit runs no better than the worst of its twins."""
    worst = max(executions, key=lambda each: (each.fell_back, each.mode is Mode.FLOAT, each.mode is Mode.WEIGHT_ONLY))
    timed = [each.seconds for each in executions if each.seconds is not None]
    return replace(
        worst,
        saturates=any(each.saturates for each in executions),
        seconds=sum(timed) if timed else None,
        multiplies=sum(each.multiplies for each in executions),
    )
