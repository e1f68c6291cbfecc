"""Splits names into the sets that links join."""

from collections.abc import Iterable, Sequence


def connected(names: Iterable[str], links: Iterable[Sequence[str]]) -> list[list[str]]:
    """The connected sets, in the order of `names`. Each link joins all the names in it."""
    parent = {name: name for name in names}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for link in links:
        for name in link[1:]:
            parent[root(name)] = root(link[0])
    sets: dict[str, list[str]] = {}
    for name in parent:
        sets.setdefault(root(name), []).append(name)
    return list(sets.values())
