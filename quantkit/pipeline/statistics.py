"""Takes statistics that were gathered earlier, if they can serve the job."""

import os

from quantkit.calibration.stats import Stats
from quantkit.errors import DataError
from quantkit.model.backend import Backend


def checked_stats(stats: Stats | str | os.PathLike[str] | None, backend: Backend) -> Stats | None:
    loaded = stats if stats is None or isinstance(stats, Stats) else Stats.load(stats)
    if loaded and loaded.digest != backend.digest:
        raise DataError("These statistics belong to another model. Calibrate this one.")
    return loaded
