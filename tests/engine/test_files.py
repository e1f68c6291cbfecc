import errno
import signal
import subprocess
import sys

import pytest

from quantkit.errors import OutputError
from quantkit.files import check_writable, replacing


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out.onnx").write_text("old")
    with pytest.raises(OutputError, match="No space"), replacing(path) as staged:
        staged.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.onnx", "old")]


def test_a_kill_in_mid_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "out.onnx").write_text("old")
    script = (
        "import os, pathlib, sys; from quantkit.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as staged: staged.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_text() == "old"


def test_an_earlier_savedmodel_is_replaced_whole(tmp_path):
    (path := tmp_path / "out.savedmodel").mkdir()
    for name in ("saved_model.pb", "stale"):
        (path / name).write_text("old")
    with replacing(path) as staged:
        staged.mkdir()
        (staged / "saved_model.pb").write_text("new")
    assert [(file.name, file.read_text()) for file in tmp_path.rglob("*") if file.is_file()] == [
        ("saved_model.pb", "new")
    ]


@pytest.mark.parametrize("name", ["photos.savedmodel", "photos.onnx"])
def test_a_folder_of_other_things_is_never_replaced(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "cat.jpg").touch()
    with pytest.raises(OutputError, match="no earlier result"):
        check_writable(tmp_path / name)


def test_a_missing_folder_is_found_before_the_work(tmp_path):
    with pytest.raises(OutputError, match="Cannot write"):
        check_writable(tmp_path / "missing" / "out.onnx")
