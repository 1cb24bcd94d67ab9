"""One declaration, through every installer."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from tests.cache.test_odd_machines import mounted, read_only
from tests.installers import BACKENDS, PYPROJECT, Environment, build, make_wheelhouse
from tests.manual.test_manual import blocks_of
from tests.support import ANSWER, REPOSITORY, finish, output_of, program

USE = "import mypkg; print(mypkg.ext.ops.answer(), mypkg.ext.status().origin)"


@pytest.fixture(scope="module")
def wheelhouse(shared_project):
    return make_wheelhouse(shared_project)


@pytest.fixture
def environment(project, wheelhouse):
    project.write("pyproject.toml", PYPROJECT)
    project.write(".gitignore", "value.h\n*.so\n")
    project.write(
        "src/mypkg/__init__.py", "import opkiln\next = opkiln.Extension.from_package(__name__, 'fused')"
    )
    project.write("src/mypkg/opkiln.toml", "[extensions.fused]\nframework = 'ctypes'\nsources = ['csrc/*.c']")
    project.write("src/mypkg/csrc/a.c", ANSWER)
    project.write("src/mypkg/csrc/value.h", "#define VALUE 1")
    return Environment(project, wheelhouse)


@pytest.mark.parametrize("form", ["wheel", "sdist", "editable"])
@pytest.mark.parametrize("isolated", [True, False])
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_it_installs_and_runs(project, environment, backend, installer, isolated, form):
    project.write("pyproject.toml", BACKENDS[backend])
    if not isolated:
        assert environment.install("uv", backend, "editables", "opkiln").returncode == 0
    what = {"wheel": [project.root], "editable": ["-e", project.root]}.get(form) or [
        build(project, "sdist")[0]
    ]

    done = environment.install(installer, *what, *([] if isolated else ["--no-build-isolation"]))

    assert done.returncode == 0, done.stdout + done.stderr
    assert environment.run(USE) == ("1 build" if form == "editable" else "1 prebuilt")
    project.write("src/mypkg/csrc/value.h", "#define VALUE 2")
    assert environment.run(USE) == ("2 build" if form == "editable" else "1 prebuilt")
    assert project.compiled() == ["a.c"] * (2 if form == "editable" else 1)


def test_an_sdist_has_even_the_ignored_headers(project, environment):
    with tarfile.open(build(project, "sdist")[0]) as archive:
        assert "mypkg-1.0/src/mypkg/csrc/value.h" in archive.getnames()
    assert project.compiled() == []


def test_a_prebuilt_wheel_needs_no_compiler_cache_or_writable_site(project, environment):
    assert environment.install("uv", build(project)[0]).returncode == 0
    shutil.rmtree(project.cache)
    prefix = [*mounted(read_only(environment.folder)), "env", "PATH=/nonexistent"]

    done = finish(environment.start(USE, prefix=prefix, CC=None, CXX=None))

    assert (done.stdout, done.stderr) == ("1 prebuilt\n", "")
    assert not project.cache.exists()


@pytest.mark.parametrize(
    ("installer", "command"), [("pip", "-m pip uninstall mypkg"), ("uv", "uv pip uninstall --python")]
)
def test_a_conflicting_distribution_is_named_with_its_installers_command(
    project, environment, installer, command
):
    project.write(
        "own/opkiln.toml",
        "conflicts = ['MyPkg', 'absent']\n[extensions.own]\nframework = 'ctypes'\nsources = ['a.c']",
    )
    project.write("own/a.c", "")
    load = f"import opkiln; opkiln.Extension.from_file({str(project.root / 'own')!r}, 'own').load()"
    assert environment.install("uv", "opkiln").returncode == 0
    environment.run(load)

    assert environment.install(installer, build(project)[0]).returncode == 0

    message = finish(environment.start(load)).stderr
    assert (
        "LoadError" in message
        and "MyPkg 1.0 is installed" in message
        and command in message.replace("MyPkg", "mypkg")
    )
    doctor = finish(project.spawn([environment.python, "-m", "opkiln", "doctor", "own"], PYTHONPATH=None))
    assert doctor.returncode == 1 and "conflicts" in doctor.stdout


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_a_chosen_framework_becomes_a_build_requirement(project, environment, backend):
    project.write("pyproject.toml", BACKENDS[backend])
    with open(project.root / "src/mypkg/opkiln.toml", "a") as file:
        file.writelines(
            f"\n[extensions.{name}_op]\nframework = '{name}'\nsources = ['csrc/a.c']"
            for name in ("torch", "jax")
        )

    done = environment.install("uv", project.root, OPKILN_FRAMEWORKS="jax==0.0.1")
    assert done.returncode != 0 and "jax==0.0.1" in done.stderr and "torch" not in done.stderr

    assert environment.install("uv", project.root).returncode == 0
    assert environment.run(USE) == "1 prebuilt"
    (shipped,) = environment.folder.glob("lib/*/site-packages/mypkg/opkiln.prebuilt")
    assert [path.name for path in shipped.iterdir()] == ["fused"]


def test_uv_builds_a_path_dependency_of_init_again_after_an_edit_to_its_cxx(project, environment):
    project.command("init", "squares", "--framework", "ctypes")
    source, code = (
        project.root / "squares/src/squares/csrc/square.cpp",
        "import squares; print(squares.square(3))",
    )

    for expected in ("9.0", "6.0"):
        done = environment.install("uv", project.root / "squares", UV_NO_CONFIG=None)
        assert done.returncode == 0 and environment.run(code, OPKILN_JIT=0) == expected, done.stderr
        source.write_text(source.read_text().replace("x * x", "x + x"))


@pytest.fixture(scope="module")
def distributions(shared_project):
    """opkiln's sdist, the wheel that is built from that, and a git URL."""
    clone, git = shared_project.folder / "clone", program("git")
    shutil.copytree(REPOSITORY / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, clone)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
        subprocess.run([git, *words], cwd=clone, check=True)
    folder = shared_project.folder / "dist"
    output_of(
        shared_project.spawn([sys.executable, "-m", "build", "--no-isolation", "-o", folder, REPOSITORY])
    )
    return {
        "sdist": next(folder.glob("*.gz")),
        "wheel": next(folder.glob("*.whl")),
        "git": f"git+file://{clone}",
    }


def test_opkilns_own_distributions_pass_twine_and_hold_every_file_of_the_source(project, distributions):
    check = [sys.executable, "-m", "twine", "--no-color", "check", "--strict"]
    assert (
        output_of(project.spawn([*check, distributions["sdist"], distributions["wheel"]])).count("PASSED")
        == 2
    )

    files = (path for path in (REPOSITORY / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
    with zipfile.ZipFile(distributions["wheel"]) as archive:
        assert {str(path.relative_to(REPOSITORY / "src")) for path in files} <= set(archive.namelist())


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_opkiln_itself_runs_the_readmes_examples_outside_the_checkout(
    project, shared_project, environment, distributions, form
):
    done = environment.install("pip", distributions[form])
    assert done.returncode == 0, done.stderr
    shutil.copytree(REPOSITORY / "examples", project.folder / "examples")
    blocks = [text for language, text in blocks_of(REPOSITORY / "README.md") if language == "python"]
    # The frameworks come from this environment, whose link to the checkout is not followed.
    lines = [f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})", *blocks]
    lines.append("print(opkiln.__file__.startswith(sys.prefix), y.tolist(), norm.status().available)")

    printed = environment.run("\n".join(lines), **shared_project.environment, CXXFLAGS="-O0")

    assert printed == "True [0.5, 0.5, 0.5] True"
