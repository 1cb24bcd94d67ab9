"""Sharded arrays stay sharded, on four devices in JAX and four processes in torch."""

import re
import sys

import pytest

from tests.support import REPOSITORY, finish, output_of

GATHERED = [
    ("mul_whole", "a", "its rule has no *"),
    ("norm", "x", "x[*, d] is sharded along an axis that is not its *"),
    ("total", "x", "sum[] has no *"),
]


def start(project, module, *arguments, **variables):
    words = [sys.executable, "-m", f"tests.portable.{module}", *arguments]
    return project.spawn(words, cwd=REPOSITORY, GLOO_SOCKET_IFNAME="lo", **variables)


def gathers_in(done):
    """Gives what was said to be gathered, after checking that nothing was while nothing needed to be."""
    assert done.returncode == 0, done.stderr[-4000:]
    before, after = done.stderr.split("nothing has been gathered")
    assert "is sharded" not in before
    return re.findall(
        r"opkiln: (\w+): argument '(\w+)' is sharded, but (.*)\. So every device gathers it", after
    )


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_jax_gathers_only_what_it_must_and_says_so_once(shared_project, axes):
    assert gathers_in(finish(start(shared_project, "sharded_jax", axes, JAX_NUM_CPU_DEVICES=4))) == GATHERED


def test_dtensors_are_gathered_only_where_they_must_be_and_that_is_said_once(shared_project, tmp_path):
    ranks = [start(shared_project, "sharded_torch", rank, tmp_path / "meeting") for rank in range(4)]

    for done in list(map(finish, ranks)):
        assert gathers_in(done) == [*GATHERED, ("add_all_whole", "ys", "its rule has no *")]
        assert done.stdout.startswith("mul: argument 'b' must be a DTensor on the mesh of the others")


def test_the_example_trains_on_sharded_arrays_in_both_frameworks(shared_project):
    words = [sys.executable, REPOSITORY / "examples/portable/train_sharded.py"]

    printed = output_of(shared_project.spawn(words, GLOO_SOCKET_IFNAME="lo"))

    assert printed.splitlines() == [f"{name}: the loss falls from 1.72 to 0.02" for name in ("torch", "jax")]
