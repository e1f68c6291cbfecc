"""Narrows a plan that the runtime gets wrong down to the units at fault, and leaves those float."""

import bisect

from quantkit.errors import RuntimeRefusal
from quantkit.model.graph import Mode
from quantkit.quantizer.job import Choice, Choices
from quantkit.quantizer.placement.modes import place
from quantkit.quantizer.planner import Planner
from quantkit.quantizer.search.evaluator import Evaluator, sqnr

_MOST_CULPRITS = 8
_WRONG_BY_DB = 10.0  # sound fusions differ from the plain graph by about one step, and so are about as faithful
_HARMLESS_DB = 30.0


def repair(planner: Planner, evaluator: Evaluator) -> Choices:
    """The choices that keep the faulty units float. Raises `RuntimeRefusal` if that does not help."""
    job, decided = planner.job, dict[str, Choice]()
    while fault := _fault(planner, evaluator, choices := place(job, planner.stats, decided)):
        names = [name for name, choice in choices.items() if choice.mode is not Mode.FLOAT]

        def fails_with_first(count: int, names: list[str] = names, choices: Choices = choices) -> bool:
            return bool(_fault(planner, evaluator, {**choices, **dict.fromkeys(names[count:], Choice(Mode.FLOAT, ""))}))

        if job.recipe.integer_only or job.recipe.io != "float" or len(decided) == _MOST_CULPRITS or fails_with_first(0):
            raise RuntimeRefusal(f"No quantized model was made, because {fault}. Try the recipe weight_only.")
        culprit = names[bisect.bisect_left(range(1, len(names)), True, key=fails_with_first)]
        decided[culprit] = Choice(Mode.FLOAT, f"with it quantized, {fault}")
    return decided


def _fault(planner: Planner, evaluator: Evaluator, choices: Choices) -> str | None:
    plan = planner.plan(choices)
    try:
        fused = sqnr(evaluator.expected, evaluator.answers(plan))
    except RuntimeRefusal as refusal:
        return f"the runtime fails ({refusal})"
    try:
        wrong = (
            fused < _HARMLESS_DB
            and sqnr(evaluator.expected, evaluator.answers(plan, plain=True)) > fused + _WRONG_BY_DB
        )
    except RuntimeRefusal:  # users run it with the default options
        return None
    return "the runtime's fused kernel disagrees with the plain graph" if wrong else None
