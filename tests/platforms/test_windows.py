"""A wheel that is built here, in Python for Windows under wine."""

import subprocess

import pytest

from opkiln import _platform
from opkiln._platform import cpu
from tests.packaging.test_cross import damage_is_reported
from tests.platforms import machines
from tests.platforms.guest import USE, Guest, wheel_for
from tests.support import LOAD_ANSWER, program

pytestmark = pytest.mark.platforms
REFUSAL = "opkiln compiles only on Linux, and on Windows it loads"


@pytest.fixture(scope="module")
def site(shared_project):
    wheel, site = wheel_for(shared_project, "win_amd64")
    assert wheel.name == "everywhere-1.0-py3-none-win_amd64.whl"
    return site


@pytest.fixture(scope="module")
def windows(shared_project, site):
    return Guest(shared_project, machines.windows(), site)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_results_failed_checks_and_gradients(windows, framework):
    assert windows.run(USE, framework) == f"prebuilt {int('avx2' in cpu.features())}"


def test_a_library_needs_only_windows_itself_and_is_read_as_llvm_reads_it(site):
    (path,) = site.glob("*/opkiln.prebuilt/norm/*/norm.dll")

    library = _platform.read_library(str(path))

    by_llvm = subprocess.check_output([program("llvm-objdump-22"), "-p", path], text=True)
    assert library.needed() == [line.split()[-1] for line in by_llvm.splitlines() if "DLL Name:" in line]
    assert all(name.startswith(("api-ms-win-", "KERNEL32")) for name in library.needed())
    assert [symbol.name for symbol in library.dynamic_symbols()] == ["opkiln_operators_v2"]
    damage_is_reported(path)


def test_a_library_can_be_named_and_a_ctypes_one_shows_only_its_own_functions(windows, site):
    path = next(site.glob("*/opkiln.prebuilt/levels/*/levels.dll"))
    code = f"import opkiln; print(dir(opkiln.load('a', library='Z:{path}', framework='ctypes')))"

    assert windows.run("-c", code) == "['has_vectors', 'whole_pi']"


def test_compiling_gets_one_clear_error(shared_project, windows):
    shared_project.answer()

    said = windows.attempt("-c", f"import opkiln; {LOAD_ANSWER}").stderr

    assert said.count("Traceback") == 1 and "UnavailableError" in said and REFUSAL in said


def test_run_hands_over_to_torch(shared_project, windows):
    shared_project.write("main.py", "from torch.utils.cpp_extension import load_inline\nload_inline('a', '')")

    done = windows.attempt("-m", "opkiln", "run", "main.py")

    assert "a is left to torch's own builder" in done.stderr
    assert done.returncode == 1 and "_write_ninja_file_and_build_library" in done.stderr  # wine has no MSVC


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("doctor everywhere", 0, REFUSAL),
        ("explain everywhere", 0, "prebuilt"),
        ("build everywhere", 0, "prebuilt"),
        ("init new --framework portable", 0, "new"),
        ("cache list", 1, "needs Linux"),
        ("audit a.dll", 1, "needs Linux"),
        ("warm", 1, "Linux"),
        ("run --record r.jsonl -c pass", 1, "needs Linux"),
        ("run --sanitize -c pass", 1, "Linux"),
    ],
)
def test_each_command_works_or_says_that_it_needs_linux(windows, command, status, said):
    done = windows.attempt("-m", "opkiln", *command.split())

    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status and said in done.stdout + done.stderr, done.stdout + done.stderr
