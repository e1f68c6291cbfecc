"""Tests of the package as users install it. They need a package index, so only `make wheel-test` runs them."""

import functools

import pytest

from tests.installed.packaging import Environment, build_wheel
from tests.installed.stand_ins import write_stand_ins


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("build"), through_sdist=False)


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """Gives the environment that holds the wheel with just the named extras."""
    return functools.cache(lambda *extras: Environment(tmp_path_factory.mktemp("environment"), wheel, extras))


@pytest.fixture
def folder(tmp_path):
    """A user's folder, outside the checkout."""
    write_stand_ins(tmp_path)
    return tmp_path
