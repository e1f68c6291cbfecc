"""Shorthands for describing a model's inputs and reading data through the spool."""

import json

import numpy as np

from quantkit.data.options import Described
from quantkit.data.spool import open_spool
from quantkit.model.signature import Port, Signature


def port(name="x", shape=(None, 4), dtype="float32", **more):
    return Port(name=name, shape=shape, dtype=np.dtype(dtype), **more)


def signature(*ports, name=""):
    return Signature(name=name, inputs=ports, outputs=())


def spooled(dataset, *ports, **flags):
    """The feeds of each sample, and the warnings other than the one about few samples."""
    found, warnings = samples(dataset, *ports, **flags)
    return [dict(sample.feeds) for sample in found], warnings


def samples(dataset, *ports, metadata=None, folder=None, outputs=(), **flags):
    """The samples whole, and the same warnings."""
    model = [Signature(name="", inputs=ports or (port(),), outputs=outputs)]
    with open_spool(Described(dataset, flags), model, progress=False, metadata=metadata, folder=folder) as spool:
        return list(spool), [text for text in spool.warnings if "has only" not in text]


def column(dataset, *ports, name="x", **flags):
    return [feeds[name] for feeds in spooled(dataset, *ports, **flags)[0]]


def write_tokenizer(path, words):
    """A BERT-like tokenizer: [PAD] is 3, [UNK] 0, [CLS] 1, [SEP] 2, and the words count from 4."""
    vocabulary = {token: index for index, token in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", *words])}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.write_text(json.dumps(description))
    return str(path)
