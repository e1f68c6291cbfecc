"""What each method is worth: it is turned off in turn, and the result is compared with the default's."""

import argparse
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import quantkit
from benchmarks.markdown import print_machine, print_table
from benchmarks.runtimes import open_runner, seconds_in_turns, sqnr_db
from benchmarks.workspace import folder, load_samples
from quantkit import pipeline
from quantkit.quantizer.tuning import TUNING
from quantkit.recipe.load import resolve_recipe

HEADER = ("Model", "Without", "SQNR, dB", "Time of the result", "Size", "CPU time to plan")


@dataclass(frozen=True, kw_only=True)
class Without:
    """The changes that turn one method off."""

    mode: str = ""  # it can matter only if the default has a unit with weights in this mode
    kernel: str = ""  # or only if a unit runs on this kernel
    recipe: Mapping[str, object] = field(default_factory=dict)
    tuning: Mapping[str, object] = field(default_factory=dict)


NO_MINOR_CONVOLUTIONS = {"minor_convolution_share": 0, "minor_convolution_share_in_blocks": 0}
METHODS = {
    "GPTQ": Without(recipe={"rounding": "nearest"}),
    "refining": Without(recipe={"refine": False}),
    "the move to the least-squares fit": Without(tuning={"refine_move": 0}),
    "scales chosen within GPTQ": Without(kernel="MatMulNBits", tuning={"block_gptq": False}),
    "the best of many scales": Without(tuning={"scale_search_width": 0}),
    "bias correction": Without(recipe={"bias_correction": False}),
    "bounded pairs": Without(recipe={"bounded_pairs": False}),
    "cross-layer equalization": Without(mode="static", recipe={"equalize": False}),
    "headroom for quiet channels": Without(mode="static", tuning={"channel_headroom": False}),
    "guesses for silent channels": Without(tuning={"guess_quiet_channels": False}),
    "least-squares ranges": Without(mode="static", recipe={"ranges": "minmax"}),
    "clipping counted double": Without(mode="static", tuning={"clipping_weight": 1}),
    "ranges weighted by readers": Without(mode="static", tuning={"weigh_ranges_by_readers": False}),
    "narrowing": Without(mode="static", tuning={"narrow_ranges": False}),
    "the margin on symmetric inputs": Without(mode="static", tuning={"symmetric_input_margin": 1}),
    "headroom for a detector's last layers": Without(mode="static", tuning={"head_room": 0}),
    "room for new values": Without(mode="static", tuning={"tail_share": 0}),
    "padded channels": Without(mode="static", tuning={"most_channel_growth": 1}),
    "the folded stem": Without(mode="static", tuning={"fold_stems": False}),
    "mixed precision": Without(mode="static", recipe={"placement": "table"}),
    "sparing that is nearly free": Without(mode="static", tuning={"modest_db": 0}),
    "SmoothQuant": Without(mode="dynamic", recipe={"smooth": False}),
    "room for longer inputs": Without(mode="dynamic", tuning={"far_call_share": 0}),
    "the check of the methods": Without(tuning={"most_checked_weights": 0}),
    "centring": Without(mode="dynamic", tuning={"gain_for_centring": math.inf}),
    "outlier channel splitting": Without(mode="dynamic", tuning={"most_split_growth": 0}),
    "per-token scales": Without(mode="dynamic", tuning={"gain_for_per_token": math.inf}),
    "measured effects": Without(mode="dynamic", tuning={"weigh_effects": False}),
    "skipped padding": Without(mode="dynamic", recipe={"skip_padding": False}),
    "a float patch embedding": Without(mode="weight_only", tuning=NO_MINOR_CONVOLUTIONS),
    "blocks of 8 bits": Without(kernel="MatMulNBits", recipe={"int8_blocks": False}),
    "smoothing of blocks": Without(kernel="MatMulNBits", tuning={"int8_smoothing": 0, "int4_smoothing": 0}),
    "the rotation of blocks": Without(kernel="MatMulNBits", tuning={"rotation": 0}),
    "the search for a block's scale": Without(kernel="MatMulNBits", tuning={"block_shrinks": (1.0,)}),
}


def tuned(changes: Mapping[str, object]) -> AbstractContextManager[object]:
    return patch.object(pipeline, "TUNING", dataclasses.replace(TUNING, **changes))


def rows(model: Path, data: Path, methods: Sequence[str], base: quantkit.Recipe) -> Iterator[Sequence[object]]:
    samples = load_samples(data)
    calibration, judged = samples[::2], samples[1::2]
    with tuned(NO_MINOR_CONVOLUTIONS):  # the one change that needs more statistics than the default
        stats = quantkit.calibrate(model, calibration, recipe=base, progress=False)

    def make(name: str, without: Without) -> tuple[Path, quantkit.Report, float]:
        start = time.process_time()
        with tuned(without.tuning):
            recipe = dataclasses.replace(base, **without.recipe)
            result = quantkit.quantize(model, calibration, stats=stats, recipe=recipe, progress=False)
        path = folder("ablation") / f"{name}{model.suffix}"
        result.save(path)
        return path, result.report, time.process_time() - start

    expected = [*map(open_runner(model, 1), judged)]
    default, report, default_seconds = make("default", Without())
    default_db = sqnr_db(default, judged, expected)
    modes = {unit.mode for unit in report.units if unit.weights}
    yield model.stem, "", f"{default_db:.1f}", "", "", f"{default_seconds:.0f} s"
    for name in methods:
        if METHODS[name].mode and METHODS[name].mode not in modes:
            continue
        if METHODS[name].kernel and all(unit.kernel != METHODS[name].kernel for unit in report.units):
            continue
        changed, _, seconds = make("changed", METHODS[name])
        if changed.read_bytes() == default.read_bytes():
            yield model.stem, name, "the same file"
            continue
        calls = [partial(open_runner(file, 1), judged[0]) for file in (default, changed)]
        before, after = seconds_in_turns(calls, clock=time.thread_time)  # one thread, so its own time is all of it
        yield (
            model.stem,
            name,
            f"{sqnr_db(changed, judged, expected) - default_db:+.1f}",
            f"{after / before - 1:+.0%}",
            f"{changed.stat().st_size / default.stat().st_size - 1:+.0%}",
            f"{seconds:.0f} s",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a float .onnx or .tflite file")
    parser.add_argument("samples", type=Path, help="a folder of .npz files; half calibrate, and the others judge")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    parser.add_argument("--recipe", help="a preset or a file to start from, such as int4")
    options = parser.parse_args()
    print_machine("onnxruntime" if options.model.suffix == ".onnx" else "ai-edge-litert")
    print_table(HEADER, rows(options.model, options.samples, options.methods, resolve_recipe(options.recipe)))


if __name__ == "__main__":
    main()
