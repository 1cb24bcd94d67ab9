"""The oldest JAX that portable operators run in, that with sharding, and one that is too old."""

import sys

import pytest

from tests import corpus
from tests.platforms.guest import USE
from tests.support import REPOSITORY, finish, output_of

pytestmark = pytest.mark.platforms


def jax_of(version):
    wanted = (f"jax=={version}", f"jaxlib=={version}")
    return corpus.installed(f"jax-{version}", *wanted, options=["--no-deps", "--no-compile"])


@pytest.mark.parametrize(("version", "tests"), [("0.6.2", "jax and not gathers"), ("0.8.1", "jax_gathers")])
def test_the_tests_of_portable_operators_pass_in_it(project, version, tests):
    argv = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "tests.platforms.older_jax",
        "-k",
        tests,
        "tests/portable",
    ]

    assert " passed" in output_of(
        project.spawn(argv, cwd=REPOSITORY, PYTHONPATH=jax_of(version), CC=None, CXX=None)
    )


def test_an_older_one_gets_a_clear_error(project):
    path = f"{jax_of('0.5.3')}:{USE.parent / 'package'}"

    done = finish(project.spawn([sys.executable, USE, "jax"], PYTHONPATH=path))

    assert done.stderr.endswith(
        "jax 0.5.3 is installed, but portable operators need 0.6.2 or later. Upgrade it.\n"
    )
