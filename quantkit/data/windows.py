"""Cuts a recording, of sound or of a table's rows, into the windows that a model takes."""


def count_windows(total: int, length: int) -> int:
    return -(-total // length)


def window(total: int, length: int, index: int) -> range:
    """Windows follow each other, and the last ends with the recording. Only a short recording gives a short one."""
    start = max(min(index * length, total - length), 0)
    return range(start, min(start + length, total))
