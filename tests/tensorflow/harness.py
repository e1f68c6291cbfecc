"""Small TensorFlow models, and the way from one to a running result without the report's cost."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit.backends.formats import identify, open_backend
from quantkit.backends.tensorflow.library import require
from quantkit.calibration.runner import gather
from quantkit.model.backend import Artifact, Backend
from quantkit.model.plan import Plan
from quantkit.model.signature import Sample
from quantkit.quantizer.job import Job
from quantkit.quantizer.needs import stats_request
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.planner import Planner
from quantkit.recipe.load import resolve_recipe
from quantkit.recipe.rules import settings_by_unit
from quantkit.targets.catalog import TARGETS

tf = require()
RUNNABLE = ("xla", "onednn", "stablehlo")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def traced(function, *shapes, dtype="float32"):
    specs = [shape if isinstance(shape, tf.TensorSpec) else tf.TensorSpec(shape, dtype) for shape in shapes]
    return tf.function(function, input_signature=specs, autograph=False)


def opened(model, target="xla"):
    return open_backend(identify(model), TARGETS[target])


def samples_for(backend, rows):
    """`rows` are tuples of arrays in port order, or a dict of such lists by signature."""
    by_name = rows if isinstance(rows, dict) else {backend.signatures[0].name: rows}
    return [
        Sample(signature=s.name, feeds={p.name: x for p, x in zip(s.inputs, row, strict=True)}, seed=seed)
        for s in backend.signatures
        for seed, row in enumerate(r if isinstance(r, tuple) else (r,) for r in by_name[s.name])
    ]


@dataclass
class Quantized:
    backend: Backend
    plan: Plan
    artifact: Artifact
    samples: list[Sample]

    def run(self, samples=None, **options):
        with self.artifact.open(threads=1, **options) as runner:
            return [runner.run(sample) for sample in samples or self.samples]

    def outputs(self, **options):
        """The first output of each sample."""
        return [next(iter(outputs.values())) for outputs in self.run(**options)]

    def modes(self, *ops):
        """As read from the file, for the units with these operators."""
        found = self.artifact.inspect(self.backend.graph, None).units
        return [found[unit.name].mode.value for unit in self.backend.graph.units if unit.op in ops]

    def saved(self, path: Path) -> Path:
        self.artifact.write(path)
        return path


def quantized(model, rows, target="xla", recipe="minmax", **settings):
    backend, chosen = opened(model, target), replace(resolve_recipe(recipe), **settings)
    samples, graph = samples_for(backend, rows), backend.graph
    job = Job(graph=graph, target=TARGETS[target], recipe=chosen, settings=settings_by_unit(chosen, graph))
    stats = gather(backend, samples, stats_request(job), False)
    plan = Planner(job, stats).plan(place(job, stats))
    return Quantized(backend, plan, backend.emit(plan), samples)


def prepared_outputs(backend, sample):
    with backend.observe(backend.graph.outputs, ()) as observe:
        seen = observe(sample)
    return [seen[name] for name in backend.graph.outputs]


def assert_close(actual, expected, share=0.03):
    """Within a share of the float output's range."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= share * (np.ptp(expected) or np.abs(expected).max())
