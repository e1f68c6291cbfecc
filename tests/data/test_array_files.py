import io
import os
import zipfile

import numpy as np
import pytest

from quantkit.errors import DataError
from tests.data.spooling import column, port, spooled

X = np.arange(24, dtype=np.float32).reshape(6, 4)


def claiming(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(16)


def test_one_file_is_a_stack_and_a_folder_has_a_sample_in_each_file(tmp_path):
    np.save(tmp_path / "stack.npy", X)
    np.savez_compressed(tmp_path / "stack.npz", x=X, y=np.arange(6))
    np.savez(tmp_path / "unnamed.npz", X, np.arange(6))
    for kind, save in (("npy", np.save), ("NPZ", np.savez)):
        (tmp_path / kind).mkdir()
        for index, row in enumerate(X):
            with (tmp_path / kind / f"{index}.{kind}").open("wb") as file:
                save(file, row)
    for name in ("stack.npy", "stack.npz", "unnamed.npz", "npy", "NPZ"):
        np.testing.assert_array_equal(column(str(tmp_path / name)), X[:, None])
        assert len(column(tmp_path / name, count=3)) == 3


def test_strays_are_skipped_and_counted(tmp_path):
    np.savez(tmp_path / "0.npz", x=X[0])
    np.save(tmp_path / "labels.npy", np.arange(3))
    for name in (".DS_Store", "Thumbs.db", "._0.npz", "notes.txt"):
        (tmp_path / name).write_bytes(b"\0")
    (tmp_path / "loop").symlink_to(tmp_path)
    feeds, (warning,) = spooled(tmp_path)
    assert len(feeds) == 1
    assert "Skipped 5 stray files" in warning


def test_any_cut_or_changed_byte_is_refused_by_name_or_harmless(tmp_path):
    path = tmp_path / "sample.npz"
    np.savez_compressed(path, x=X)
    whole = path.read_bytes()
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place])
        with pytest.raises(DataError, match=r"sample\.npz"):
            spooled(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            np.testing.assert_array_equal(column(path), X[:, None])
        except DataError as error:
            assert "sample.npz" in str(error)


def test_a_header_that_claims_terabytes(tmp_path):
    (tmp_path / "a.npy").write_bytes(claiming((10**12, 4)))
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive:
        archive.writestr("x.npy", claiming((10**12, 4)))
    with zipfile.ZipFile(tmp_path / "c.npz", "w") as archive:
        archive.writestr("x.npy", claiming((10**12, 4)))
        archive.infolist()[0].file_size = 16 * 10**12 + 128
    for name, message in (("a.npy", "damaged"), ("b.npz", "claims the shape"), ("c.npz", "claims more than 4 GiB")):
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            spooled(tmp_path / name)


def test_a_header_that_claims_endless_empty_samples(tmp_path):
    (tmp_path / "a.npy").write_bytes(claiming((10**12, 0)))
    with pytest.raises(DataError, match=r"a\.npy"):
        spooled(tmp_path / "a.npy", port(shape=(None, None)))


def test_pickled_objects_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "b.npz", x=np.array([Trap()]))
    for name in ("a.npy", "b.npz"):
        with pytest.raises(DataError, match=name):
            spooled(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_paths_that_hold_no_samples(tmp_path):
    for name in ("empty", "strays", "pipe", "pointer"):
        (tmp_path / name).mkdir()
    (tmp_path / "strays/photo.heic").touch()
    os.mkfifo(tmp_path / "pipe/0.npy")
    os.mkfifo(tmp_path / "pipe.toml")
    (tmp_path / "pointer/0.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in {
        "missing": "does not exist",
        "x" * 5000: "does not exist",
        "empty": "is empty",
        "strays": r"only photo\.heic",
        "strays/photo.heic": "not a kind of file",
        "pipe": "not a plain file",
        "pipe.toml": "not a plain file",
        "pointer": r"0\.npz is damaged",
    }.items():
        with pytest.raises(DataError, match=message):
            spooled(tmp_path / name)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_stored_integers_for_a_float_input_need_a_normalization(tmp_path, dtype):
    np.save(tmp_path / "a.npy", X.astype(dtype))
    with pytest.raises(DataError, match=f"{dtype}.*as they are, or scaled.*`normalize=`"):
        spooled(tmp_path / "a.npy")
    np.testing.assert_array_equal(column(tmp_path / "a.npy", normalize="none"), X[:, None])


def test_pcm_arrays_are_scaled_as_sound():
    assert column([np.int16([-32768, 0, 8192, 16384])], normalize="signed")[0].tolist() == [[-1, 0, 0.25, 0.5]]


def test_a_sets_scale_applies_or_is_refused(tmp_path):
    (tmp_path / "set.toml").write_text('files = "a.npy"\nscale = 0.5')
    np.save(tmp_path / "a.npy", X.astype(np.uint16))
    np.testing.assert_array_equal(column(tmp_path / "set.toml"), X[:, None] / 2)
    np.save(tmp_path / "a.npy", X)
    with pytest.raises(DataError, match="normalized already"):
        spooled(tmp_path / "set.toml")
