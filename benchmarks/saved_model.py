"""A Keras ResNet-18 as a SavedModel: quantkit's two targets beside TensorFlow's own quantizer."""

import argparse
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.cost import CommandError
from benchmarks.markdown import print_machine, print_table
from benchmarks.public_models import MODELS, Data
from benchmarks.runtimes import open_runner, seconds_in_turns, sqnr_db
from benchmarks.tools import run_tool
from benchmarks.workspace import Sample, folder, save_samples

HEADER = ("Tool", "SQNR, dB", "Speed-up")
TOOLS = ("quantkit xla", "quantkit onednn", "TensorFlow quantizer")
_MODEL = "resnet18_keras"


def float_folder(example: Sample) -> Path:
    import keras

    source = folder("saved_model") / "float.savedmodel"
    if not source.exists():
        MODELS[_MODEL].write(source.with_suffix(".keras"), example)
        keras.saving.load_model(source.with_suffix(".keras")).export(source, verbose=False)
    return source


def rows(data: Data) -> Iterator[Sequence[object]]:
    samples = MODELS[_MODEL].samples(data)
    calibration, judged = save_samples(samples[::2], folder("saved_model", "calibration")), samples[1::2]
    source = float_folder(samples[0])
    results = []
    for tool in TOOLS:
        try:
            run_tool(tool, source, calibration, source.with_stem(tool))
            results.append(source.with_stem(tool))
        except CommandError as error:
            yield tool, f"failed: {error}"
    float_seconds, *times = seconds_in_turns([partial(open_runner(file, 0), judged[0]) for file in (source, *results)])
    expected = [*map(open_runner(source, 0), judged)]
    for file, seconds in zip(results, times, strict=True):
        yield file.stem, f"{sqnr_db(file, judged, expected):.1f}", f"{float_seconds / seconds:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of photos")
    parser.add_argument("--samples", type=int, default=64, help="to calibrate on; as many others are judged on")
    options = parser.parse_args()
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # the target onednn needs it, and the float model gains from it too
    print_machine("tensorflow")
    print_table(HEADER, rows(Data(photos=options.photos, text=None, count=2 * options.samples)))


if __name__ == "__main__":
    main()
