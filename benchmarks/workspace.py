"""The folder where models, samples and results lie between runs."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import numpy.typing as npt

Sample = dict[str, npt.NDArray[np.generic]]

REPOSITORY = Path(__file__).resolve().parent.parent


def folder(*names: str) -> Path:
    path = REPOSITORY.joinpath("build", "benchmarks", *names)
    path.mkdir(parents=True, exist_ok=True)
    return path


def save_samples(samples: Iterable[Sample], destination: Path) -> Path:
    destination.mkdir(exist_ok=True)
    for stale in destination.glob("*.npz"):
        stale.unlink()
    for index, sample in enumerate(samples):
        np.savez(destination / f"{index:05}.npz", allow_pickle=False, **sample)
    return destination


def load_samples(source: Path) -> list[Sample]:
    return [dict(np.load(file)) for file in sorted(source.glob("*.npz"))]


def megabytes(model: Path) -> float:
    """The size of a model with its external data."""
    return sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*")) / 1e6
