"""setuptools, scikit-build-core and meson-python."""

import os
import platform
import sys
import tarfile
import zipfile

import pytest

import opkiln
from tests.installers import SETUPTOOLS, build
from tests.packaging.test_wheels import USE, declare, shipped, unpack
from tests.support import finish, output_of, python_module

SQUARE = """
    #include <opkiln/op.h>
    void square(opkiln::In<double> x, opkiln::Out<double> y) { for (int i = 0; i < x.size(); ++i) y[i] = x[i] * x[i]; }
    OPKILN_OP("square(x[n]) -> y[n]", square);
"""
LOADER = """
    from importlib.resources import files
    import opkiln
    ext = opkiln.Extension("square", library=files(__name__) / "libsquare.so", framework="portable")
"""
CMAKE = """
    cmake_minimum_required(VERSION 3.18)
    project(mypkg CXX)
    find_package(opkiln {} REQUIRED)
    add_library(square MODULE square.cpp)
    target_link_libraries(square PRIVATE opkiln::op)
    install(TARGETS square DESTINATION mypkg)
"""
MESON = """
    project('mypkg', 'cpp', default_options: ['cpp_std=c++17'])
    python = import('python').find_installation(pure: false)
    include = run_command(python, '-c', 'import opkiln; print(opkiln.get_include())', check: true).stdout().strip()
    shared_module('square', 'square.cpp', cpp_args: ['-I' + include], dependencies: dependency('threads'),
                  install: true, install_dir: python.get_install_dir() / 'mypkg')
    python.install_sources('mypkg/__init__.py', subdir: 'mypkg')
"""
PATH = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"


@pytest.fixture
def declared(project):
    declare(project)
    project.write("pyproject.toml", SETUPTOOLS)


def test_setuptools_and_hatchling_ship_the_same_files(project):
    declare(project)
    by_hatchling = contents(build(project)[0])
    project.write("pyproject.toml", SETUPTOOLS)

    wheel = build(project)[0]

    assert contents(wheel) == by_hatchling and shipped(wheel) == ["fused"]
    assert wheel.name == f"mypkg-1.0-py3-none-linux_{platform.machine()}.whl"
    with zipfile.ZipFile(wheel) as archive:
        assert b"Root-Is-Purelib: false" in archive.read("mypkg-1.0.dist-info/WHEEL")


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "dist-info" not in name}


def test_what_setuptools_keeps_in_its_build_folder_is_not_shipped_again(project, declared):
    extra = project.write("src/mypkg/csrc/b.c", "int extra;")
    build(project)
    extra.unlink()

    assert project.run(USE, cwd=unpack(project, build(project)[0]), OPKILN_JIT=0) == "1 prebuilt"
    wheel = build(project, OPKILN_PREBUILD="none")[0]
    assert shipped(wheel) == [] and wheel.name.endswith("-any.whl")


def test_a_project_keeps_its_own_commands_and_modules(project, declared):
    project.write("own.c", python_module("own", 7))
    project.write(
        "setup.py",
        """
        import setuptools, setuptools.command.build
        class Build(setuptools.command.build.build):
            def run(self):
                super().run()
                open(f"{self.build_lib}/mypkg/made.py", "w").close()
        setuptools.setup(cmdclass={"build": Build}, ext_modules=[setuptools.Extension("mypkg.own", ["own.c"])])
        """,
    )

    wheel = build(project)[0]

    assert "-cp{}{}-".format(*sys.version_info) in wheel.name
    code = f"import mypkg.made, mypkg.own; print(mypkg.own.answer()); {USE}"
    assert project.run(code, cwd=unpack(project, wheel)).splitlines() == ["7", "1 prebuilt"]


def test_a_cmake_project_goes_whole_into_the_sdist_of_setuptools(project, declared):
    project.write(
        "src/mypkg/opkiln.toml",
        "[extensions.fused]\nframework = 'ctypes'\ncmake = { source-dir = 'csrc', target = 'a' }",
    )
    names = ("CMakeLists.txt", "config.h.in", "cmake/More.cmake")
    for name in names:
        project.write(f"src/mypkg/csrc/{name}", "")

    with tarfile.open(build(project, "sdist")[0]) as archive:
        assert {f"mypkg-1.0/src/mypkg/csrc/{name}" for name in (*names, "a.c")} <= set(archive.getnames())


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("[tool.opkiln.setuptools]\nstrict = true", "a.c:1"),
        ("[tool.opkiln.setuptools]\nstrikt = true", "Did you mean 'strict'"),
        ("[tool.opkiln]\nstrict = true", "takes one table, [tool.opkiln.setuptools]"),
        ("[tool.opkiln.setuptools]\n[tool.setuptools]\npackages = []", "see that setuptools' `packages` has"),
    ],
)
def test_setuptools_fails_with_the_cause(project, declared, table, said):
    project.write("src/mypkg/csrc/a.c", "oops")
    project.write("pyproject.toml", SETUPTOOLS.replace("[tool.opkiln.setuptools]", table))

    wheel, stderr = build(project)

    assert not wheel and said in stderr and "Traceback" not in stderr


def test_a_setuptools_project_without_the_table_is_left_alone(project, declared):
    project.write("pyproject.toml", SETUPTOOLS.replace("[tool.opkiln.setuptools]", ""))

    wheel, said = build(project)

    assert wheel.name.endswith("-any.whl") and project.compiled() == []
    assert said.count("src/mypkg/opkiln.toml is not prebuilt, since pyproject.toml lacks") == 1


@pytest.mark.parametrize(
    ("backend", "file", "text"),
    [
        ("scikit_build_core.build", "CMakeLists.txt", CMAKE.format(opkiln.__version__)),
        ("mesonpy", "meson.build", MESON),
    ],
    ids=["scikit-build-core", "meson-python"],
)
def test_another_backend_builds_a_portable_library_itself(project, backend, file, text):
    head = f"[build-system]\nrequires = []\nbuild-backend = '{backend}'\n[project]\nname = 'mypkg'\nversion = '1.0'"
    for name, content in {
        "pyproject.toml": head,
        file: text,
        "square.cpp": SQUARE,
        "mypkg/__init__.py": LOADER,
    }.items():
        project.write(name, content)
    (project.root / "dist").mkdir()

    wheel, stderr = build(project, PATH=PATH)

    assert wheel, stderr
    code = "import mypkg, numpy; print(mypkg.ext.ops.square(numpy.arange(3.0)).tolist())"
    assert project.run(code, cwd=unpack(project, wheel), OPKILN_JIT=0) == "[0.0, 1.0, 4.0]"


def test_one_cmake_project_serves_opkiln_and_plain_cmake_which_checks_the_version(project):
    import numpy

    project.write("square.cpp", SQUARE)
    project.write("CMakeLists.txt", CMAKE.format(""))
    ops = project.extension("square", framework="portable", cmake={"target": "square"}).ops
    assert ops.square(numpy.arange(3.0)).tolist() == [0, 1, 4]

    configure = ["cmake", "-B", "build", f"-Dopkiln_ROOT={os.path.dirname(opkiln.get_include())}"]
    output_of(project.spawn(configure, PATH=PATH))
    project.write("CMakeLists.txt", CMAKE.format("99"))
    assert f"version: {opkiln.__version__}" in finish(project.spawn(configure, PATH=PATH)).stderr
