"""A hash of what a model computes, which is the same for each save of it."""

import hashlib

from quantkit.backends.tensorflow.prepare.plumbing import entry_digest
from quantkit.backends.tensorflow.program import Program


def content_digest(program: Program) -> str:
    """`program` has its variables' values."""
    flow = program.flow
    digest = hashlib.sha256()
    for name, entry in sorted(program.entries.items()):
        digest.update(name.encode() + entry_digest(flow, entry))
    for name, values in sorted(program.variables.items()):
        digest.update(name.encode())
        digest.update(repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())
    called = {node.attrs[name].func.name for node in flow.nodes.values() for name in node.attrs}
    if called & flow.library.keys():  # the bodies of loops and branches
        for name in sorted(flow.library):
            digest.update(flow.library[name].SerializeToString(deterministic=True))
    for file in sorted(program.assets.values()):
        with (program.folder / "assets" / file).open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
