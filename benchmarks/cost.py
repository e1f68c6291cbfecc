"""What a command costs in time and memory."""

import json
import resource
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class CommandError(Exception):
    """The command failed. The message is the last line that it printed."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # resident, of the command's largest process


def cost_of(*command: object) -> Cost:
    # A child starts with its parent's peak memory, so a small process must stand in between.
    finished = subprocess.run(
        [sys.executable, "-P", Path(__file__), *map(str, command)], capture_output=True, text=True
    )
    if finished.returncode:
        raise CommandError(finished.stderr.strip().rpartition("\n")[2] or "it ended without a message")
    return Cost(**json.loads(finished.stdout))


def _launch(command: list[str]) -> None:
    start = time.perf_counter()
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(1)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_mb = usage.ru_maxrss * _BYTES_PER_RSS_UNIT / 1e6
    print(json.dumps(asdict(Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_mb))))


if __name__ == "__main__":
    _launch(sys.argv[1:])
