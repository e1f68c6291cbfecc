"""A plan does not depend on which plans the planner made before it."""

from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit.backends.formats import identify, open_backend
from quantkit.model.graph import Mode
from quantkit.quantizer.job import Choice, Job
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.planner import Planner
from quantkit.recipe.rules import settings_by_unit
from quantkit.targets.onnx import ONNXRUNTIME
from tests.onnx.outcome import samples
from tests.onnx.test_random_graphs import STEPS, build


@settings(max_examples=25)
@given(steps=STEPS, data=st.data())
def test_a_plan_is_the_same_after_any_other_plans(steps, data):
    model, recipe = build(steps, 1), quantkit.Recipe()
    stats = quantkit.calibrate(model, samples(16, x=(2, 12, 4, 4)), progress=False)
    backend = open_backend(identify(model), ONNXRUNTIME)
    job = Job(graph=backend.graph, target=ONNXRUNTIME, recipe=recipe, settings=settings_by_unit(recipe, backend.graph))

    def some_choices():
        decided = {}
        for unit in data.draw(st.lists(st.sampled_from(job.graph.units), max_size=3)):
            stores = unit.weights and Mode.WEIGHT_ONLY in job.kernel(unit).modes
            decided[unit.name] = Choice(
                data.draw(st.sampled_from([Mode.WEIGHT_ONLY, Mode.FLOAT])) if stores else Mode.FLOAT, ""
            )
        return place(job, stats, decided)

    def file_of(plan):
        return backend.emit(plan).native().SerializeToString()

    experienced = Planner(job, stats)
    for choices in (some_choices(), place(job, stats), some_choices(), some_choices()):
        assert file_of(experienced.plan(choices)) == file_of(Planner(job, stats).plan(choices))
