import zipfile
from pathlib import Path

from tests.installed.packaging import build_wheel, tracked_files


def packaged_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_the_wheel_holds_every_file_of_the_package(wheel):
    assert packaged_files(wheel) == set(tracked_files("quantkit"))


def test_a_wheel_from_the_sdist_holds_them_too(tmp_path):
    assert packaged_files(build_wheel(tmp_path, through_sdist=True)) == set(tracked_files("quantkit"))


def test_the_installed_copy_is_the_one_that_runs(installed, folder):
    found = installed().run("python", "-c", "import quantkit; print(quantkit.__file__)", folder=folder)
    assert Path(found.stdout.strip()).is_relative_to(installed().path)
