"""What a wheel holds, and when its libraries are used."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile

import pytest

import opkiln
from opkiln._packaging.contents import needed_files
from opkiln._packaging.layout import Layout
from opkiln._spec.request import Request
from tests.installers import PYPROJECT, build
from tests.support import ANSWER, finish, output_of, program, python_module, write

USE = "import mypkg; print(mypkg.ext.ops.answer(), mypkg.ext.status().origin)"
MACHINE = platform.machine()


def declare(project, toml="", framework="ctypes", source=ANSWER, hook=""):
    project.write("pyproject.toml", PYPROJECT + hook)
    project.write(
        "src/mypkg/__init__.py", "import opkiln\next = opkiln.Extension.from_package(__name__, 'fused')"
    )
    project.write(
        "src/mypkg/opkiln.toml",
        f"[extensions.fused]\nframework = '{framework}'\nsources = ['csrc/*.c']\n{toml}",
    )
    project.write("src/mypkg/csrc/a.c", source)
    project.write("src/mypkg/csrc/value.h", "#define VALUE 1")


def unpack(project, wheel):
    """As an installer would, on a machine with an empty cache."""
    site = project.folder / "site"
    shutil.rmtree(site, ignore_errors=True)
    shutil.rmtree(project.cache, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    project.compiled()
    return site


def shipped(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return sorted(name.split("/")[2] for name in archive.namelist() if name.endswith("prebuilt.json"))


def test_two_builds_give_the_same_bytes_and_no_path_of_this_machine(project):
    source = python_module("fused", "VALUE + 0 * puts(__FILE__)").replace(
        "#include", '#include "value.h"\n#include'
    )
    declare(project, "cflags = ['-g']", "torch", source)
    copy = shutil.copytree(project.root, project.folder / "another place")

    first, second = (
        build(project)[0],
        build(project, root=copy, OPKILN_CACHE_DIR=project.folder / "other cache")[0],
    )

    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    assert first.name == f"mypkg-1.0-{python}-{python}-linux_{MACHINE}.whl"
    assert first.read_bytes() == second.read_bytes()
    with zipfile.ZipFile(first) as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert not [
        path
        for path in (project.folder, sys.prefix, sys.base_prefix)
        if path != "/usr" and os.fsencode(path) in everything
    ]


def test_a_wheel_for_another_torch_says_why_and_compiles_its_sources(project):
    declare(project, framework="torch", source=python_module("fused", 3))
    site = unpack(project, build(project)[0])
    assert project.run(USE, cwd=site) == "3 prebuilt"
    (label,) = site.rglob("prebuilt.json")
    data = json.loads(label.read_text())
    data["record"]["facts"]["torch"] = "2.9.0"
    label.write_text(json.dumps(data))

    message = project.fail(USE, cwd=site, CC="absent", CXX="absent")
    assert "was not found" in message and "built for torch 2.9.0, but" in message

    done = finish(project.start(USE, cwd=site))
    assert done.stdout == "3 build\n"
    assert len([line for line in done.stderr.splitlines() if "built for torch 2.9.0, but" in line]) == 1
    assert finish(project.start(USE, cwd=site)).stderr == ""


@pytest.mark.parametrize(
    ("change", "reason", "answer"),
    [
        (lambda site: write(site / "mypkg/csrc/value.h", "#define VALUE 2"), "value.h changed", 2),
        (lambda site: write(site / "mypkg/csrc/b.c", ""), "built with other sources", 1),
        (
            lambda site: edit(site / "mypkg/opkiln.toml", "sources", "cflags = ['-g']\nsources"),
            "other cflags",
            1,
        ),
        (lambda site: os.truncate(next(site.rglob("*.so")), 5000), "is truncated", 1),
        (
            lambda site: edit(next(site.rglob("prebuilt.json")), '"format": 1', '"format": 9'),
            "newer opkiln",
            1,
        ),
        (
            lambda site: edit(next(site.rglob("prebuilt.json")), '"glibc": ', '"glibc": "9.1", "was": '),
            "needs glibc 9.1",
            1,
        ),
        (
            lambda site: edit(
                next(site.rglob("prebuilt.json")),
                '"libstdcxx": null',
                '"libstdcxx": ["GLIBCXX_3.4.99", "_Znwm"]',
            ),
            "needs GLIBCXX_3.4.99",
            1,
        ),
    ],
)
def test_a_library_that_does_not_fit_is_turned_down_with_its_reason(project, change, reason, answer):
    declare(project)
    wheel = build(project)[0]
    assert wheel.name == f"mypkg-1.0-py3-none-linux_{MACHINE}.whl"
    site = unpack(project, wheel)

    change(site)

    done = finish(project.start(USE, cwd=site))
    assert done.stdout == f"{answer} build\n" and reason in done.stderr


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_it_is_still_prebuilt_after_auditwheel_has_grafted_a_library(project):
    source = (
        "#include <omp.h>\nint core(void);\nint answer(void) { return core() + (omp_get_max_threads() > 0); }"
    )
    core = "[extensions.core]\nframework = 'ctypes'\nsources = ['core.c']"
    declare(project, f"openmp = true\ndepends = ['core']\n{core}", source=source)
    project.write("src/mypkg/core.c", "int core(void) { return 40; }")
    repair = [sys.executable, "-m", "auditwheel", "repair", "--exclude", "libopkiln-*", build(project)[0]]

    output_of(project.spawn(repair, PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"))

    site = unpack(project, next(project.root.glob("wheelhouse/*manylinux*.whl")))
    assert any(site.glob("mypkg.libs/lib*omp*"))
    assert project.run(USE, cwd=site, OPKILN_JIT=0) == "41 prebuilt"


def test_a_repaired_wheel_loads_where_the_name_of_a_bundled_library_is_taken(project):
    declare(
        project, "[extensions.made]\nframework = 'ctypes'\ncmake = { source-dir = 'made', target = 'made' }"
    )
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(made C)\nadd_library(side SHARED side.c)\nadd_library(made SHARED made.c)"
    project.write(
        "src/mypkg/made/CMakeLists.txt",
        lists + "\ntarget_link_libraries(made side)\ntarget_link_libraries(side gomp)",
    )
    project.write(
        "src/mypkg/made/side.c",
        "int omp_get_max_threads(void);\nint side(void) { return 30 + (omp_get_max_threads() > 0); }",
    )
    project.write("src/mypkg/made/made.c", "int side(void);\nint made(void) { return side(); }")
    other = project.write("other.c", "int side(void) { return -1; }").with_name("libside.so")
    subprocess.run(
        ["gcc", "-shared", "-Wl,-soname,libside.so", other.with_name("other.c"), "-o", other], check=True
    )
    repair = [sys.executable, "-m", "auditwheel", "repair", build(project, OPKILN_PREBUILD="all")[0]]
    output_of(project.spawn(repair, PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"))
    site = unpack(project, next(project.root.glob("wheelhouse/*.whl")))

    code = f"import ctypes; ctypes.CDLL({str(other)!r}); print(opkiln.Extension.from_package('mypkg', 'made').ops.made())"
    assert any(site.glob("mypkg.libs/libgomp*")) and project.run(code, cwd=site, OPKILN_JIT=0) == "31"


def test_strict_fails_for_a_source_that_does_not_compile_but_not_for_a_tool_that_is_missing(project):
    declare(project, source="oops", hook="strict = true")

    wheel, stderr = build(project)
    assert not wheel and "a.c:1" in stderr

    wheel, stderr = build(project, CC="absent")
    assert shipped(wheel) == [] and "may have to be compiled" in stderr
    declare(project, hook="strict = 'yes'")
    assert "strict must be true or false, not 'yes'" in build(project)[1]


def test_the_workflow_of_init_is_valid_and_builds_one_manylinux_wheel(project):
    project.command("init", "mypkg", "--framework", "torch")
    root = project.root / "mypkg"

    output_of(project.spawn([program("actionlint"), ".github/workflows/wheel.yml"], cwd=root))
    listing = [
        sys.executable,
        "-m",
        "cibuildwheel",
        "--platform",
        "linux",
        "--archs",
        "x86_64",
        "--print-build-identifiers",
    ]
    assert output_of(project.spawn(listing, cwd=root)) == "cp{}{}-manylinux_x86_64".format(*sys.version_info)
    assert (
        f'OPKILN_FRAMEWORKS = "torch=={importlib.metadata.version("torch").partition("+")[0]}"'
        in (root / "pyproject.toml").read_text()
    )


def test_a_wheel_gathers_libraries_for_several_framework_versions_but_not_for_older_sources(project):
    import torch

    declare(project, framework="torch", source=python_module("fused", 3), hook="gather = 'build/prebuilt'")
    # The installed torch under another version number.
    other = project.folder / "other/torch"
    write(other / "version.py", "__version__ = '2.99.0'")
    for name in ("__init__.py", "include", "lib"):
        (other / name).symlink_to(os.path.join(torch.__path__[0], name))
    search = os.pathsep.join(filter(None, [str(other.parent), os.environ.get("PYTHONPATH")]))
    build(project, PYTHONPATH=search)

    wheel = build(project)[0]

    assert shipped(wheel) == ["fused", "fused"]
    site = unpack(project, wheel)
    assert project.run(USE, cwd=site) == "3 prebuilt"
    assert (
        "torch2.99.0"
        in project.command("explain", "mypkg", cwd=site, PYTHONPATH=search).stdout.splitlines()[1]
    )
    project.write("src/mypkg/csrc/a.c", python_module("fused", 4))
    assert shipped(build(project)[0]) == ["fused"]


@pytest.mark.parametrize(
    ("variables", "libraries", "said"),
    [
        ({}, ["fused", "fused_two", "with_jax"], "broken may have to be compiled where it is used"),
        ({"OPKILN_FRAMEWORKS": "none"}, ["fused", "fused_two"], ""),
        (
            {"OPKILN_FRAMEWORKS": "jax>=0.4,<9, paddle", "OPKILN_PREBUILD": "all"},
            ["fused", "fused_two", "with_jax"],
            "",
        ),
        ({"OPKILN_PREBUILD": "none"}, [], ""),
        ({"OPKILN_PREBUILD": "fused, with_jax"}, ["fused", "with_jax"], ""),
        ({"OPKILN_PREBUILD": "all"}, None, "opkiln: /"),
        ({"OPKILN_PREBUILD": "fuse"}, None, "Did you mean 'fused'"),
        ({"OPKILN_FRAMEWORKS": "pytorch"}, None, "Did you mean 'torch'"),
        ({"OPKILN_FRAMEWORKS": "torch=2.13"}, None, "as pip does"),
    ],
)
def test_what_is_prebuilt_can_be_chosen(project, variables, libraries, said):
    others = """
[extensions.fused.specializations.two]
defines = { TWO = 2 }
[extensions.with_jax]
framework = 'jax'
sources = ['csrc/a.c']
[extensions.broken]
framework = 'torch'
sources = ['broken.c']
"""
    declare(project, others)
    project.write("src/mypkg/broken.c", "oops")

    wheel, stderr = build(project, **variables)

    assert said in stderr and (wheel and shipped(wheel)) == libraries
    if libraries == []:
        assert wheel.name == "mypkg-1.0-py3-none-any.whl"
        assert project.run(USE, cwd=unpack(project, wheel)) == "1 build"
    elif libraries and "fused_two" in libraries:
        code = "import mypkg; print(mypkg.ext.specialize('two', defines={'TWO': 2}).status().origin)"
        assert project.run(code, cwd=unpack(project, wheel)) == "prebuilt"


def test_a_framework_without_a_version_is_warned_of_under_isolation(project):
    declare(project, framework="paddle")
    ask = "import hatchling.build as backend; print(backend.get_requires_for_build_wheel(), backend.get_requires_for_build_sdist())"

    bare, exact = (
        finish(project.start(ask, OPKILN_FRAMEWORKS=text)) for text in ("paddle,torch", "paddle==3.3.1")
    )

    assert bare.stdout == "['paddlepaddle'] []\n" and "gives no version of paddle" in bare.stderr
    assert (exact.stdout, exact.stderr) == ("['paddlepaddle==3.3.1'] []\n", "")


def test_a_project_without_opkiln_toml_is_an_error(project):
    declare(project)
    (project.root / "src/mypkg/opkiln.toml").unlink()
    assert "has no opkiln.toml" in build(project)[1]


def test_a_cmake_project_and_a_vendored_library_work_from_a_wheel(project):
    vendored = project.write("src/mypkg/lib/v.c", "int vendored(void) { return 20; }")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", vendored, "-o", vendored.with_name("libvendored.so")], check=True
    )
    cmake = "[extensions.made]\nframework = 'ctypes'\ncmake = { source-dir = 'made', target = 'made' }"
    source = "int vendored(void);\nint answer(void) { return vendored(); }"
    declare(project, f"libraries = ['vendored']\nlibrary_dirs = ['lib']\n{cmake}", source=source)
    project.write(".gitignore", "*.so")
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(made C)\nadd_library(side SHARED side.c)\nadd_library(made SHARED made.c)"
    project.write("src/mypkg/made/CMakeLists.txt", lists + "\ntarget_link_libraries(made side)")
    project.write("src/mypkg/made/side.c", "int side(void) { return 30; }")
    project.write("src/mypkg/made/made.c", "int side(void);\nint made(void) { return side(); }")

    assert "linux" in build(project, OPKILN_PREBUILD="none")[0].name
    site = unpack(project, build(project, OPKILN_PREBUILD="all")[0])

    shutil.rmtree(project.root / "src")
    code = f"{USE}; print(opkiln.Extension.from_package('mypkg', 'made').ops.made())"
    assert project.run(code, cwd=site, OPKILN_JIT=0).splitlines() == ["20 prebuilt", "30"]
    assert not [
        path
        for path in site.rglob("opkiln.prebuilt/*/*/*")
        if os.fsencode(project.folder) in path.read_bytes()
    ]


@pytest.mark.parametrize("framework", ["ctypes", "torch", "jax", "paddle", "portable", "python"])
def test_init_makes_a_package_that_builds_and_passes_its_own_test(project, framework):
    assert project.command("init", "My-Ops", "--framework", framework).returncode == 0
    root = project.root / "My-Ops"

    site = unpack(project, build(project, root=root, OPKILN_PREBUILD="all")[0])

    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", root / "tests"]
    assert " passed" in output_of(project.spawn(tests, cwd=site, OPKILN_JIT=0))
    assert opkiln.Extension.from_file(site / "my_ops", "my_ops").status().origin == "prebuilt"


def test_init_overwrites_nothing_and_refuses_a_name_that_cannot_work(project):
    kept = project.write("mine/pyproject.toml", "mine")

    for folder, message in (("mine", "exists"), ("json", "would clash"), ("3d", "cannot name a package")):
        done = project.command("init", folder, "--framework", "ctypes")
        assert done.returncode == 1 and message in done.stderr

    assert [path for path in project.root.rglob("*") if path.is_file()] == [
        kept
    ] and kept.read_text() == "mine"


SETUP = """
    from setuptools import setup
    from {} import BuildExtension, CppExtension

    class Mine(BuildExtension.with_options(no_python_abi_suffix={}, use_ninja=False)):
        def build_extensions(self):
            self.extensions[0].define_macros.append(("LATE", "100"))
            super().build_extensions()

    extension = CppExtension(
        "pkg.inner", ["a.cpp", "b.c"], include_dirs=["include"], define_macros=[("ONE", None)], undef_macros=["NDEBUG"],
        extra_compile_args={{"cxx": ["-DTEXT=\\"a b\\"", "-std=c++20"], "nvcc": ["--nothing"]}}, extra_link_args=["-s"],
    )
    setup(name="pkg", version="1", packages=["pkg"], ext_modules=[extension], cmdclass={{"build_ext": Mine}})
"""


def test_a_setup_py_gains_the_cache_by_one_import_or_under_run_and_needs_no_opkiln_later(project):
    value = "VALUE + ONE + LATE + sizeof(TEXT) + from_c()"
    project.write(
        "a.cpp",
        '#include <value.h>\n#ifdef NDEBUG\n#error\n#endif\nextern "C" int from_c();\n'
        + python_module("inner", value),
    )
    project.write("b.c", "int from_c(void) { int class = 1000; return class; }")
    project.write("include/value.h", "#define VALUE 10")
    project.write("pkg/__init__.py", "")
    copy = shutil.copytree(project.root, project.folder / "copy")
    write(project.root / "setup.py", SETUP.format("opkiln.compat.torch", False))
    write(copy / "setup.py", SETUP.format("torch.utils.cpp_extension", True))

    output_of(project.spawn([sys.executable, "setup.py", "build_ext", "--inplace"]))
    done = project.command("run", "setup.py", "build_ext", "--inplace", cwd=copy)

    assert done.returncode == 0, done.stderr
    assert project.compiled() == ["a.cpp", "b.c"]
    assert any(project.root.glob("pkg/inner.cpython-*.so")) and (copy / "pkg/inner.so").exists()
    shutil.rmtree(project.cache)
    code = "import sys; sys.modules['opkiln'] = None; import torch, pkg.inner; print(pkg.inner.answer())"
    assert project.run(code, cwd=copy) == "1115"


def test_the_extensions_of_a_setup_py_share_one_pool(project):
    for name in "abc":
        project.write(f"{name}.cpp", "")
    project.write(
        "setup.py",
        """
        from setuptools import setup
        from opkiln.compat.torch import BuildExtension, CppExtension
        setup(name="p", ext_modules=[CppExtension(n, [f"{n}.cpp"]) for n in "abc"], cmdclass={"build_ext": BuildExtension})
        """,
    )
    project.before_each_compile(
        'touch "$source.on"; sleep 1; ls *.on | wc -l >> counts; sleep 0.3; rm "$source.on"'
    )

    output_of(project.spawn([sys.executable, "setup.py", "build_ext"], OPKILN_JOBS=2))

    assert max(map(int, (project.root / "counts").read_text().split())) == 2


def test_an_ignored_header_that_only_the_compiler_can_name_is_shipped_and_tracked(project):
    source = "#define TEXT(x) #x\n#include TEXT(value.h)\nint answer(void) { return VALUE; }"
    declare(project, source=source, hook="gather = 'build'")
    project.write(".gitignore", "*.h\n/build\n")
    build(project, CFLAGS="-DVALUE=9 -w")
    project.write("src/mypkg/csrc/value.h", "#define VALUE 2")

    wheel = build(project)[0]

    site = unpack(project, wheel)
    assert (site / "mypkg/csrc/value.h").exists() and project.run(USE, cwd=site) == "2 prebuilt"


def test_gather_leaves_out_builds_with_other_flags_and_stays_out_of_an_sdist(project):
    declare(project, hook="gather = 'gathered'")
    build(project, CFLAGS="-march=native")

    assert shipped(build(project)[0]) == ["fused"]
    assert shipped(build(project, OPKILN_PREBUILD="none")[0]) == []
    assert "Add it to .gitignore" in build(project, "sdist")[1]


def test_an_extension_that_links_to_an_earlier_one_waits_for_it(project):
    project.write("core.cpp", 'extern "C" int core() { return 3; }')
    project.write("top.cpp", 'extern "C" int core();\nextern "C" int top() { return core(); }')
    project.write(
        "setup.py",
        """
        from setuptools import setup
        from opkiln.compat.torch import BuildExtension, CppExtension
        extensions = [CppExtension("libcore", ["core.cpp"]), CppExtension("top", ["top.cpp"], libraries=["core"], library_dirs=["out"])]
        setup(name="p", ext_modules=extensions, cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)})
        """,
    )
    project.before_each_compile("case $source in *core.cpp) sleep 1;; esac")

    output_of(project.spawn([sys.executable, "setup.py", "build_ext", "--build-lib", "out"], OPKILN_JOBS=2))

    assert b"libcore.so" in (project.root / "out/top.so").read_bytes()


def test_a_library_with_a_dot_in_its_name_or_named_in_full_is_needed(project):
    files = [str(project.write(f"lib/{name}", "")) for name in ("liba-1.2.so.3", "libb.so.1", "libbb.so")]
    request = Request(
        "x", "ctypes", str(project.root), libraries=("a-1.2", ":libb.so.1"), library_dirs=("lib",)
    )

    assert sorted(needed_files(request, Layout([request], request.root, "x", request.root))) == files[:2]


@pytest.mark.parametrize("strict", [False, True])
def test_a_source_that_was_left_out_is_a_warning_and_with_strict_an_error(project, strict):
    declare(
        project,
        source="int left_out(void);\nint answer(void) { return left_out(); }",
        hook="strict = true" * strict,
    )

    wheel, said = build(project)

    assert bool(wheel) != strict and "would not load" in said and "left_out" in said
