"""quantkit beside its peers on public models: fidelity, speed, size, and what each tool itself costs."""

import argparse
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.cost import CommandError, Cost
from benchmarks.markdown import print_machine, print_table
from benchmarks.public_models import MODELS, Data
from benchmarks.runtimes import open_runner, seconds_in_turns, sqnr_db
from benchmarks.tools import NO_DATA, run_tool
from benchmarks.workspace import Sample, folder, megabytes, save_samples
from quantkit.files import replacing

HEADER = ("Model", "Tool", "SQNR, dB", "1 thread", "All threads", "Size", "CPU time, memory to make")


def float_files(name: str, example: Sample) -> tuple[Path, Path]:
    """The model that the tools read, and the same model for the runtime that their results run in."""
    source = folder(name) / f"float{MODELS[name].suffix}"
    if not source.exists():
        with replacing(source) as staged:
            MODELS[name].write(staged, example)
    reference = source.with_suffix(".tflite") if source.suffix == ".keras" else source
    if not reference.exists():
        run_tool("TFLite converter", source, NO_DATA, reference)
    return source, reference


def rows(name: str, data: Data) -> Iterator[Sequence[object]]:
    samples = MODELS[name].samples(data)
    calibration, judged = save_samples(samples[::2], folder(name, "calibration")), samples[1::2]
    source, reference = float_files(name, samples[0])
    costs: dict[Path, Cost] = {}
    for tool in ("quantkit", *MODELS[name].peers):
        try:
            costs[reference.with_stem(tool)] = run_tool(tool, source, calibration, reference.with_stem(tool))
        except CommandError as error:
            yield name, tool, f"failed: {error}"
    (alone, together), *timings = zip(
        *(
            seconds_in_turns([partial(open_runner(file, threads), judged[0]) for file in (reference, *costs)])
            for threads in (1, os.cpu_count() or 1)
        ),
        strict=True,
    )
    yield name, "float", "", f"{alone * 1e3:.1f} ms", f"{together * 1e3:.1f} ms", f"{megabytes(reference):.0f} MB"
    expected = [*map(open_runner(reference, 1), judged)]
    for (file, cost), (one_thread, all_threads) in zip(costs.items(), timings, strict=True):
        yield (
            name,
            file.stem,
            f"{sqnr_db(file, judged, expected):.1f}",
            f"{alone / one_thread:.2f}x",
            f"{together / all_threads:.2f}x",
            f"{megabytes(file) / megabytes(reference):.0%}",
            f"{cost.cpu_seconds:.0f} s, {cost.peak_mb:.0f} MB",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of photos; without it, only the text models run")
    parser.add_argument("--text", type=Path, help="UTF-8 prose (default: Python's language reference)")
    parser.add_argument("--samples", type=int, default=64, help="to calibrate on; as many others are judged on")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    options = parser.parse_args()
    possible = [name for name, model in MODELS.items() if options.photos or not model.needs_photos]
    lacking = [name for name in options.models or () if name not in possible]
    if lacking:
        parser.error(f"{lacking[0]} needs --photos")
    data = Data(photos=options.photos, text=options.text, count=2 * options.samples)
    print_machine("onnxruntime", "nncf", "ai-edge-litert", "keras")
    print_table(HEADER, (row for name in options.models or possible for row in rows(name, data)))


if __name__ == "__main__":
    main()
