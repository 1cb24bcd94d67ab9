"""What a release stored opens today. The folders beside this file never change."""

import json
import pickle
import shutil
import sys
import zipfile

import pytest

from tests.stored import declarations
from tests.stored.freeze import HERE, PRINT_KEYS, sources_of
from tests.support import REPOSITORY, output_of, python_module

NO_COMPILER = {"PATH": "/nonexistent", "CC": None, "CXX": None}
LOAD_ANSWERS = """
    answer = opkiln.Extension.from_file("src/kept", "answer")
    print(answer.ops.answer(), answer.specialize("more").ops.answer(), answer.status().origin)
"""


@pytest.fixture(scope="module", params=["0b60e0a"])
def release(request):
    return HERE / request.param


@pytest.fixture(scope="module")
def released_code(release, tmp_path_factory):
    return {"PYTHONPATH": sources_of(release.name, tmp_path_factory.mktemp("released"))}


@pytest.fixture
def project(project):
    shutil.copytree(HERE / "project", project.root, dirs_exist_ok=True)
    return project


def test_the_cache_serves_and_is_whole(project, release):
    shutil.copytree(release / "cache", project.cache)
    project.cache.chmod(0o700)

    assert project.run(LOAD_ANSWERS, **NO_COMPILER) == "42 43 cache"
    assert project.command("cache", "verify").stdout == "every entry is whole\n"
    assert project.command("cache", "clear").returncode == 0 and project.cached("*/*") == []


def test_the_signed_remote_serves(project, release):
    remote = shutil.copytree(release / "remote", project.folder / "remote")

    printed = project.run(
        LOAD_ANSWERS, OPKILN_REMOTE=remote, OPKILN_TRUSTED_KEYS=release / "signer.pub", **NO_COMPILER
    )

    assert printed == "42 43 remote"


def test_the_wheel_runs_in_every_framework(project, release):
    with zipfile.ZipFile(next(release.glob("*.whl"))) as wheel:
        wheel.extractall(project.folder / "site")

    printed = project.run(
        """
        import jax, kept, numpy, paddle, torch
        print(kept.answer.ops.answer(), kept.answer.specialize("more").ops.answer(), kept.arrays.status().origin)
        for array in (numpy.array, torch.tensor, jax.numpy.array, paddle.to_tensor):
            x, y = (array(numpy.array(values, "float32")) for values in ([1, 2], [10, 20]))
            print(kept.arrays.ops.spread(x, 2, negate=True).tolist(), kept.arrays.ops.add_to(x, y).tolist())
            try:
                kept.arrays.ops.add_to(-x, y).tolist()
            except Exception as error:
                print("x starts with -1" in str(error))
        """,
        PYTHONPATH=project.folder / "site",
        **NO_COMPILER,
    )

    assert printed.splitlines() == ["42 43 prebuilt", *["[-1.5, -3.0, -1.5, -3.0] [11.0, 22.0]", "True"] * 4]


def test_pickled_extensions_are_whole(release):
    stored = pickle.loads((release / "extensions.pickle").read_bytes())

    assert {name: stored[name] for name in declarations.extensions()} == declarations.extensions()
    assert stored["from file"].specialize("more").name == "answer_more"
    assert stored["from file"]._handle.request.package == ("/project/opkiln.toml", ("kept-cu12",), ())
    assert list(stored["full"]._handle.hooks.functions.values()) == [declarations.hook]
    assert stored["arrays"]._handle.callbacks == {("shape", "spread"): declarations.shape}
    assert repr(stored["ops"]) == "<operators of 'core': not loaded yet>"


def test_the_keys_are_the_same(project, release):
    argv = [sys.executable, "-c", PRINT_KEYS, project.root / "src/kept"]

    keys = output_of(project.spawn(argv, cwd=REPOSITORY))

    assert json.loads(keys) == json.loads((release / "keys.json").read_text())


def test_what_the_released_code_builds_here_is_not_compiled_again(project, released_code):
    """These depend on the compilers and frameworks at hand, so they cannot be stored."""
    project.write("module.c", python_module("module", 7))
    project.write("kernel.cu", '__global__ void kernel() {}\nextern "C" int eight() { return 8; }')
    project.write("flags.rsp", "-DBASE=9")
    code = """
        from opkiln.compat.torch import load
        for extension in (
            *(opkiln.Extension("module", "module.c", framework=name) for name in ("torch", "jax", "paddle")),
            opkiln.Extension("kernel", "kernel.cu", framework="ctypes", cuda_archs="8.0", cudaflags=["-O2"]),
            opkiln.Extension("flagged", "src/kept/core.c", framework="ctypes", cflags=["@flags.rsp"]),
            opkiln.Extension("made", framework="ctypes", cmake={"source_dir": ".", "target": "made"}, root="made"),
            opkiln.Extension.from_file("src/kept", "answer"),
        ):
            print(extension.build())
        print(load("module", ["module.c"], extra_cflags=["-O1"]).answer())
    """
    project.write("made/CMakeLists.txt", "project(made C)\nadd_library(made SHARED made.c)")
    project.write("made/made.c", "int made(void) { return 1; }")

    built = project.run(code, **released_code)

    assert project.run(code, OPKILN_JIT=0) == built and built.endswith("\n7")


def test_what_the_released_code_pickles_here_loads_and_runs_its_hooks(project, released_code):
    project.write("hooks.py", "def greet(ops): print('hooked', ops.answer())")
    project.run(
        """
        import hooks, pickle
        answer = opkiln.Extension.from_file("src/kept", "answer")
        answer.on_load(hooks.greet)
        pickle.dump(answer, open("answer.pickle", "wb"))
        """,
        **released_code,
    )

    printed = project.run("import pickle; print(pickle.load(open('answer.pickle', 'rb')).ops.answer())")

    assert printed == "hooked 42\n42"
