"""One declaration, through every installer."""

import shutil
import subprocess
import tarfile

import pytest

from tests.cache.test_odd_machines import mounted, read_only
from tests.installers import PYPROJECT, Environment, build, make_wheelhouse
from tests.support import ANSWER, REPOSITORY, finish, program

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
def test_it_installs_and_runs(project, environment, installer, isolated, form):
    if not isolated:
        assert environment.install("uv", "hatchling", "editables", "opkiln").returncode == 0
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


def test_only_a_chosen_framework_becomes_a_build_requirement(project, environment):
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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_opkiln_itself_installs_outside_the_checkout_and_builds_a_torch_extension(
    project, environment, source
):
    import torch

    from tests.support import python_module

    what = "opkiln"
    if source == "git":
        clone = project.folder / "clone"
        shutil.copytree(REPOSITORY / "src", clone / "src")
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(REPOSITORY / name, clone)
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
            subprocess.run([program("git"), *words], cwd=clone, check=True)
        what = f"git+file://{clone}"
    done = environment.install("pip", what)
    assert done.returncode == 0, done.stderr
    source = project.write("a.cpp", python_module("a", 5))

    printed = environment.run(
        f"import opkiln, sys, pathlib; sys.path.append({torch.__path__[0] + '/..'!r}); home = pathlib.Path(opkiln.__file__).parent; "
        f"print(opkiln.load('a', [{str(source)!r}], framework='torch').answer(), home.is_relative_to(sys.prefix), "
        "sorted(str(path.relative_to(home)) for path in home.rglob('*') if path.suffix in ('.h', '.in', '.typed')))"
    )

    home = REPOSITORY / "src/opkiln"
    data_files = sorted(
        str(path.relative_to(home)) for path in home.rglob("*") if path.suffix in (".h", ".in", ".typed")
    )
    assert printed == f"5 True {data_files}"
