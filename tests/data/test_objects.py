import itertools
import subprocess
import sys
from collections import UserDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.data.spool import open_spool
from quantkit.errors import DataError
from tests.data.spooling import column, port, signature, spooled

X = np.arange(24, dtype=np.float32).reshape(6, 4)
Y = np.arange(6)


class Reader:
    """The protocol of ONNX Runtime's CalibrationDataReader."""

    def __init__(self):
        self.rows = iter(X)

    def get_next(self):
        return next(({"x": row[None]} for row in self.rows), None)


class Loader:
    """The protocol of PyTorch's DataLoader."""

    batch_sampler = object()

    def __iter__(self):
        return iter([[X[:4], Y[:4]], [X[4:], Y[4:]]])


class MapStyle:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[index % 6], index


FORMS = {
    "stacked": lambda: X,
    "stacked with batch axes": lambda: X[:, None],
    "stacked float64": lambda: X.astype(np.float64),
    "stacked big-endian": lambda: X.astype(">f4"),
    "stacked in Fortran order": lambda: np.asfortranarray(X),
    "stacked dict": lambda: {"x": X},
    "stacked dict with labels": lambda: {"features": X, "labels": Y},
    "stacked pair with labels": lambda: (X, Y),
    "lists of rows and of labels": lambda: (X.tolist(), Y.tolist()),
    "lists of rows and of targets": lambda: (list(X), list(X + 100)),
    "keys of a split": lambda: {"x_train": X, "y_train": Y},
    "list of rows": lambda: list(X),
    "nested lists": X.tolist,
    "generator of dicts": lambda: ({"x": row[None]} for row in X),
    "any single key": lambda: [{"other": row} for row in X],
    "mappings that are no dict": lambda: [UserDict(x=row) for row in X],
    "dicts of lists with labels": lambda: [{"x": row.tolist(), "label": 1} for row in X],
    "pairs with labels": lambda: zip(X, Y, strict=True),
    "triples with weights": lambda: zip(X, Y, Y, strict=True),
    "dicts beside labels": lambda: [({"x": row}, 1) for row in X],
    "representative_dataset": lambda: lambda: ([row[None]] for row in X),
    "data reader": Reader,
    "data loader": Loader,
    "map-style": MapStyle,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form):
    feeds, warnings = spooled(FORMS[form]())
    np.testing.assert_array_equal([sample["x"] for sample in feeds], X[:, None], strict=True)
    assert not warnings


def test_onnx_runtimes_own_reader_class():
    from onnxruntime.quantization import CalibrationDataReader

    class Real(Reader, CalibrationDataReader):
        pass

    np.testing.assert_array_equal(np.concatenate(column(Real())), X)


def test_tf_data_batched_or_not():
    import tensorflow as tf

    plain = tf.data.Dataset.from_tensor_slices((X, Y))
    named = tf.data.Dataset.from_tensor_slices(({"x": X}, Y))
    for dataset in (plain, plain.batch(4), named.batch(4), plain.as_numpy_iterator(), iter(plain), tf.constant(X)):
        np.testing.assert_array_equal(column(dataset), X[:, None], strict=True)
    with pytest.raises(DataError, match="for ever"):
        spooled(plain.repeat())


def test_reading_imports_no_framework():
    script = (
        "import sys; from tests.data.spooling import *; spooled(np.ones((2, 4)));"
        "print(sorted({'torch', 'tensorflow', 'datasets', 'onnxruntime', 'PIL', 'tokenizers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    "dataset",
    [
        {"a": X + 100, "z": X},
        (X, X + 100),
        list(zip(X, X + 100, strict=True)),
        list(zip(X, X + 100, Y, strict=True)),
        [((row, row + 100), 0) for row in X],
        [{"z:0": row, "a": row + 100} for row in X],
    ],
)
def test_two_inputs_keep_their_names_and_order(dataset):
    feeds, _ = spooled(dataset, port("z", aliases=("z:0",)), port("a"))
    np.testing.assert_array_equal([sample["z"][0] for sample in feeds], X)
    np.testing.assert_array_equal([sample["a"][0] for sample in feeds], X + 100)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=5), st.integers(1, 5))
def test_batches_are_split_and_joined_to_a_fixed_size_and_no_row_is_lost(heights, size):
    rows = np.arange(sum(heights) * 4, dtype=np.float32).reshape(-1, 4)
    batches = column(iter(np.split(rows, np.cumsum(heights)[:-1])), port(shape=(size, 4)))
    assert {batch.shape for batch in batches} == {(size, 4)}
    assert len(batches) == -(-len(rows) // size)
    assert {tuple(row) for batch in batches for row in batch} == set(map(tuple, rows))


def test_an_open_first_axis_stays_whole_unless_it_counts_images():
    assert [each.shape for each in column([np.ones((5, 1, 8))], port(shape=(None, 1, 8)))] == [(5, 1, 8)]
    assert [each.shape for each in column([np.ones((2, 3, 8, 8))], port(shape=(None, 3, 8, 8)))] == [(1, 3, 8, 8)] * 2


def test_lengths_may_vary_and_may_be_zero():
    shapes = [(1, 3, 8), (1, 0, 8), (1, 50, 8)]
    assert [each.shape for each in column(map(np.ones, shapes), port(shape=(1, None, 8)))] == shapes


def test_scalars_strings_sequences_and_optional_inputs():
    ports = (
        port("rate", (), "int64"),
        port("words", (None,), object),
        port("parts", (2,), sequence=True),
        port("gain", (), optional=True),
    )
    (feeds,), _ = spooled([{"rate": 16000, "words": ["é", "b"], "parts": [np.ones(2), np.zeros(2)]}], *ports)
    assert {name: array.tolist() for name, array in feeds.items()} == {
        "rate": 16000,
        "words": ["é", "b"],
        "parts": [[1, 1], [0, 0]],
    }


def test_a_label_beside_a_string_does_not_become_text():
    assert column([("good", 1)], port(shape=(None,), dtype=object))[0].tolist() == ["good"]


def test_a_data_loader_that_collated_plain_lists():
    class Tensor(list):
        detach = None

    class Collated(Loader):
        def __iter__(self):
            return iter([{"x": [Tensor([1]), Tensor([2])]}])

    with pytest.raises(DataError, match="with_format"):
        spooled(Collated(), port(shape=(None, None)))


def test_a_full_disk_under_the_spool():
    script = """
import resource
from quantkit.errors import OutputError
from tests.data.spooling import np, spooled
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    spooled(np.ones((100, 4)))
except OutputError as error:
    print(error)
"""
    assert "TMPDIR" in subprocess.check_output([sys.executable, "-B", "-c", script], text=True)


def test_bfloat16_input():
    import ml_dtypes

    for dataset in (X, X.astype(ml_dtypes.bfloat16)):
        found = np.concatenate(column(dataset, port(dtype=ml_dtypes.bfloat16)))
        assert found.dtype == ml_dtypes.bfloat16
        np.testing.assert_array_equal(found.astype(np.float32), X)


def test_a_generator_serves_many_passes_even_if_it_reuses_its_buffer():
    def reusing():
        buffer = np.empty(4, np.float32)
        for row in X:
            buffer[:] = row
            yield buffer

    with open_spool(reusing(), [signature(port(shape=(2, 4)))], progress=False) as spool:
        for _ in range(2):
            np.testing.assert_array_equal(np.concatenate([sample.feeds["x"] for sample in spool]), X)
        assert spool.subset([2, 0]).seeds == (spool[2].seed, spool[0].seed)


def test_seeds_follow_content_and_not_place():
    def seeds(dataset):
        with open_spool(dataset, [signature(port())], progress=False) as spool:
            return list(spool.seeds)

    assert seeds(X[::-1].astype(np.float64)) == seeds(X)[::-1]
    assert len(set(seeds(X))) == len(X)


def test_memory_does_not_grow_with_the_samples():
    import tracemalloc

    tracemalloc.start()
    with open_spool((np.full(2**16, i, np.float32) for i in range(100)), [signature(port(shape=None))], progress=False):
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * 2**18


def test_signatures_take_a_dict_of_datasets_or_named_samples(tmp_path):
    signatures = [signature(port(), name="encode"), signature(port("h"), name="decode")]
    np.save(tmp_path / "encode.npy", X[:2])
    (tmp_path / "decode").mkdir()
    np.savez(tmp_path / "decode/0.npz", h=X[2])
    named = [("encode", {"x": X[0]}), ("encode", {"x": X[1]}), ("decode", {"h": X[2]})]
    for dataset in ({"encode": X[:2], "decode": [X[2]]}, named, tmp_path):
        with open_spool(dataset, signatures, progress=False) as spool:
            assert sorted((sample.signature, *sample.feeds) for sample in spool) == [
                ("decode", "h"),
                *[("encode", "x")] * 2,
            ]
    for dataset in ({"encode": X}, {"encode": X, "decode": []}, named[:2], X):
        with pytest.raises(DataError, match="decode"), open_spool(dataset, signatures, progress=False):
            pass


def test_a_value_too_large_for_the_type_names_its_input_and_sample():
    data = X.astype(np.float64)
    data[3, 1] = 1e300
    for dataset in (data, list(data)):
        with pytest.raises(DataError, match="'x' of sample 3"):
            spooled(dataset)


@pytest.mark.parametrize("dataset", [[], iter(()), {}, np.empty((0, 4)), lambda: iter(())])
def test_empty_data(dataset):
    with pytest.raises(DataError, match="empty"):
        spooled(dataset)


@pytest.mark.parametrize(
    ("dataset", "ports", "message"),
    [
        ([np.ones((1, 8, 8, 3))], [port(shape=(1, 3, 8, 8))], r"'x'.*\[1, 8, 8, 3\].*\[1, 3, 8, 8\].*channels first"),
        ([np.ones((3, 8, 8))], [port(shape=(None, 8, 8, 3))], "channels last"),
        ([np.ones(5)], [port(shape=(4,))], r"\[5\].*\[4\]"),
        ([{"ids": X, "maks": X}], [port("ids"), port("mask")], "lacks the input 'mask'.*'maks'"),
        ([X[0]], [port("a"), port("b")], "holds 1 value, and the model takes 2"),
        ([X[0] / 7], [port(dtype="int64")], "cannot hold exactly"),
        ([np.full(4, 2**40)], [port(dtype="int32")], "cannot hold exactly"),
        (["some words"], [port()], "holds text"),
        ([None], [port()], "NoneType"),
        ([X[0] * 1j], [port()], "complex"),
        ([[[1, 2], [3]]], [port()], "one shape"),
        ([X[0]], [port(dtype=object)], "takes strings"),
        (7, [port()], "holds no samples"),
        ([np.ones(3), np.ones(5)], [port(shape=(2, None))], "cannot be joined"),
        ([np.broadcast_to(np.float32(0), (10**12, 4))], [port()], "larger than 4 GiB"),
    ],
)
def test_data_that_does_not_fit(dataset, ports, message):
    with pytest.raises(DataError, match=message):
        spooled(dataset, *ports)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (X, "only 6 samples"),
        (np.ones((20, 4)), "All 20 samples are alike"),
        (np.tile(X[:2], (10, 1)), "Only 2 of the 20"),
        ([{"x": np.full(4, i), "mask": 1} for i in range(20)], "no input named 'mask'"),
        ([(np.full(4, i), np.ones(4)) for i in range(20)], "left out as labels"),
    ],
)
def test_data_that_looks_wrong_gets_one_warning(dataset, message):
    with open_spool(dataset, [signature(port())], progress=False) as spool:
        (warning,) = spool.warnings
    assert message in warning
    with open_spool(dataset, [signature(port())], progress=False, judged=True) as spool:
        (warning,) = spool.warnings
    assert message.split()[-1] in warning
    assert "evaluation data" in warning.lower()
    assert "100" not in warning


@pytest.mark.parametrize("targets", [X + 100, np.eye(6)[:, :3], Y, Y.tolist(), {"depth": X + 100}])
def test_targets_of_any_shape_are_left_out(targets):
    np.testing.assert_array_equal(column((X, targets)), X[:, None])


def test_a_list_of_two_stacks_may_be_inputs_and_targets():
    with pytest.raises(DataError, match="inputs and their labels, or two batches"):
        spooled([X, X + 100])
    assert len(column(iter([X, X + 100]))) == 2


def test_without_a_stated_order_shapes_must_tell_the_inputs_apart():
    wide, narrow = port("a", place=None), port("z", (None, 2), place=None)
    (feeds,), _ = spooled([(X[0, :2], X[1])], wide, narrow)
    assert (feeds["a"].tolist(), feeds["z"].tolist()) == ([[4, 5, 6, 7]], [[0, 1]])
    with pytest.raises(DataError, match="states no order"):
        spooled([(X[0], X[1])], wide, port("z", place=None))


def test_a_stated_length_ends_an_endless_iterator_or_is_refused_at_once():
    class Endless:
        def __init__(self, length):
            self.length, self.rows = length, itertools.cycle(X)

        def __len__(self):
            return self.length

        def __iter__(self):
            return self.rows

    np.testing.assert_array_equal(column(Endless(6)), X[:, None])
    huge = Endless(10**9)
    with pytest.raises(DataError, match="1,000,000,000 samples"):
        spooled(huge)
    np.testing.assert_array_equal(column(huge, count=2), X[:2, None])


def test_a_used_reader_is_rewound():
    class Rewinding(Reader):
        rewind = Reader.__init__

    reader = Rewinding()
    reader.get_next()
    np.testing.assert_array_equal(column(reader), X[:, None])


def test_count_is_of_samples_and_not_of_kerass_batches():
    class Batches(list):
        on_epoch_end = None

    np.testing.assert_array_equal(column(Batches([(X[:2], Y[:2])] * 4), count=3)[:2], X[:2, None])
    assert len(column(Batches([(X[:2], Y[:2])] * 4), count=3)) == 3


def test_an_array_of_strings_holds_a_sample_in_each():
    found = column(np.array(["good", "bad"]), port(shape=(None,), dtype=object))
    assert [each.tolist() for each in found] == [["good"], ["bad"]]
