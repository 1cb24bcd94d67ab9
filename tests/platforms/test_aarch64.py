"""opkiln in Python for aarch64 Linux, under qemu. Its compiler is a cross compiler that runs at full speed."""

import pytest

from tests.platforms import machines
from tests.platforms.guest import USE, Guest, wheel_for
from tests.support import LOAD_ANSWER, REPOSITORY

pytestmark = pytest.mark.platforms
WITHOUT_SVE, WITH_SVE = "neoverse-n1", "max,pauth=off"


@pytest.fixture(scope="module")
def arm(shared_project):
    return Guest(shared_project, machines.aarch64())


@pytest.fixture(scope="module")
def with_wheel(shared_project):
    wheel, site = wheel_for(shared_project, "linux_aarch64")
    assert wheel.name == "everywhere-1.0-py3-none-manylinux_2_28_aarch64.whl"
    return Guest(shared_project, machines.aarch64(), site)


@pytest.mark.parametrize(
    ("framework", "cpu", "has_sve"),
    [("numpy", WITH_SVE, 1), ("torch", WITHOUT_SVE, 0), ("jax", WITHOUT_SVE, 0)],
)
def test_a_wheel_that_is_built_here_runs_there(with_wheel, framework, cpu, has_sve):
    assert with_wheel.run(USE, framework, QEMU_CPU=cpu, OPKILN_JIT=0) == f"prebuilt {has_sve}"


def test_sources_are_built_there_for_each_cpu(shared_project):
    arm = Guest(shared_project, machines.aarch64(), USE.parent / "package")

    assert arm.run(USE, "numpy", QEMU_CPU=WITH_SVE) == "build 1"
    assert arm.run(USE, "numpy", QEMU_CPU=WITHOUT_SVE) == "cache 0"


def test_an_edit_is_seen(shared_project, arm):
    for value in (1, 2):
        shared_project.answer(value)
        assert arm.run("-c", f"import opkiln; {LOAD_ANSWER}", QEMU_CPU=WITHOUT_SVE) == str(value)


def test_a_torch_extension_is_sliced_and_runs(shared_project, arm):
    # The kernel here starts no program for aarch64 by itself.
    compiler = shared_project.write(
        "aarch64-g++",
        r"""
        #!/bin/sh
        aarch64-linux-gnu-g++ "$@" || exit
        for last; do :; done
        case $last in */slicer)
          mv "$last" "$0.slicer" && printf '#!/bin/sh\nexec qemu-aarch64 %s "$@"\n' "$0.slicer" >"$last" && chmod +x "$last"
        esac
        """,
    )
    compiler.chmod(0o755)
    code = f"""if True:
        import opkiln, torch
        ops = opkiln.load("softsign", ["{REPOSITORY}/examples/quickstart/softsign.cpp"], framework="torch")
        print(ops.softsign(torch.tensor([-3.0, 1.0])).tolist())
    """

    done = arm.attempt("-c", code, QEMU_CPU=WITHOUT_SVE, OPKILN_VERBOSE=1, CXX=compiler)

    assert done.stdout.strip() == "[-0.75, 0.5]", done.stderr
    assert "opkiln_support" in done.stderr and "unsliced" not in done.stderr


@pytest.mark.parametrize("debug", [0, 1])
def test_the_emulator_runs_a_kernel(arm, debug):
    code = f"""if True:
        import opkiln, numpy as np
        ops = opkiln.load("softmax", ["{REPOSITORY}/examples/softmax/softmax.cu"], framework="portable")
        x = np.random.default_rng(0).standard_normal((3, 200), np.float32)
        print(np.allclose(ops.softmax(x), np.exp(x) / np.exp(x).sum(1, keepdims=True)))
    """

    assert arm.run("-c", code, QEMU_CPU=WITHOUT_SVE, OPKILN_EMULATE=1, OPKILN_DEBUG=debug) == "True"
