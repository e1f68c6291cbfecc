import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from quantkit.errors import OutputError
from quantkit.files import check_writable, replacing, weights_name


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


@pytest.mark.parametrize("name", ["photos.savedmodel", "photos.onnx"])
def test_a_folder_of_other_things_is_never_replaced(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "cat.jpg").touch()
    with pytest.raises(OutputError, match="no earlier result"):
        check_writable(tmp_path / name, () if name.endswith(".savedmodel") else None)


def test_a_missing_folder_is_found_before_the_work(tmp_path):
    with pytest.raises(OutputError, match="Cannot write"):
        check_writable(tmp_path / "missing" / "out.onnx")


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "out.stats")
    with pytest.raises(OutputError, match="device or a pipe"):
        check_writable(tmp_path / "out.stats")


def save_pair(path, digit):
    with replacing(path) as staged:
        name = weights_name(staged, digit * 64)
        staged.write_text(name)
        staged.with_name(name).write_text(digit)


def read_pair(path):
    return path.with_name(path.read_text()).read_text()


def save_folder(path, files, earlier=()):
    with replacing(path, earlier=set(map(Path, earlier))) as staged:
        for name, text in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_text(text)


def read_folder(path):
    return {file.relative_to(path).as_posix(): file.read_text() for file in path.rglob("*") if file.is_file()}


def ends_at_step(step, number, save):
    """Saves in a forked process, which sends itself the signal before its `step`th change to the disk."""
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -number)
        return status != 0
    steps = itertools.count()

    def watch(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.link", "ctypes.dlsym") and next(steps) == step:
            os.kill(os.getpid(), number)

    try:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup has it ignored
        sys.addaudithook(watch)
        save()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_a_graph_and_its_weights_are_replaced_as_one(tmp_path, number):
    seen = set()
    for step in itertools.count():
        (folder := tmp_path / str(step)).mkdir()
        save_pair(path := folder / "out.onnx", "1")
        ended = ends_at_step(step, number, lambda path=path: save_pair(path, "2"))
        seen.add(read_pair(path))
        if not ended:
            break
        if number == signal.SIGHUP:
            assert not list(folder.glob(".quantkit*"))
    assert seen == {"1", "2"}
    assert len(list(folder.iterdir())) == 2


def test_only_weights_that_no_graph_needs_any_more_are_removed(tmp_path):
    (tmp_path / "out.onnx.data").write_text("another tool's")
    (path := tmp_path / "out.onnx").write_text("out.onnx.data")
    save_pair(path, "1")
    (tmp_path / "copy.onnx").write_text(path.read_text())
    save_pair(path, "2")
    with replacing(path) as staged:
        staged.write_text("one file")
    assert read_pair(tmp_path / "copy.onnx") == "1"
    assert sorted(read_folder(tmp_path).values()) == ["1", "another tool's", "one file", weights_name(path, "1" * 64)]


@pytest.mark.parametrize("new", [{"graph": "2", "assets/a": "1"}, {"graph": "2", "assets/b": "2"}])
def test_a_folder_is_replaced_as_one_and_keeps_what_the_user_added(tmp_path, new):
    old, added, seen = {"graph": "1", "assets/a": "1"}, {"assets/mine": "x", "notes/2/mine": "y"}, []
    for step in itertools.count():
        save_folder(path := tmp_path / f"{step}.savedmodel", old | added)
        ended = ends_at_step(step, signal.SIGKILL, lambda path=path: save_folder(path, new, earlier=old))
        seen.append(read_folder(path))
        if not ended:
            break
    assert (seen[0], seen[-1]) == (old | added, new | added)
    assert all(found in (seen[0], seen[-1]) for found in seen)


def test_a_file_that_the_user_added_is_not_written_over(tmp_path):
    save_folder(path := tmp_path / "out.savedmodel", files := {"graph": "1", "assets/a": "mine"})
    with pytest.raises(OutputError, match="did not write"):
        save_folder(path, {"graph": "2", "assets/a": "2"}, earlier=["graph"])
    assert read_folder(path) == files


def test_a_link_is_replaced_and_what_it_led_to_stays(tmp_path):
    save_folder(first := tmp_path / "1.savedmodel", {"graph": "1"})
    (latest := tmp_path / "latest.savedmodel").symlink_to(first)
    save_folder(latest, {"graph": "2"}, earlier=["graph"])
    assert (read_folder(first), read_folder(latest)) == ({"graph": "1"}, {"graph": "2"})
