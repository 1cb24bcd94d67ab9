"""Headers and sources from outside the package: a folder of the project, or an installed package."""

import shutil
import tarfile
import zipfile

import pytest

import opkiln
from tests.installers import BACKENDS, build
from tests.packaging.test_wheels import USE, declare, shipped, unpack
from tests.support import write

SOURCE = (
    "#include <far/far.h>\n#include <lib.h>\nint more(void);\nint answer(void) { return FAR + LIB + more(); }"
)
TOML = """
    [extensions.fused]
    framework = "ctypes"
    sources = ["csrc/*.c", "../../csrc/*.c"]
    include_dirs = ["../../third_party/far/include", "installed:lib.prefix/include"]
    [extensions.fused.specializations.two]
    sources = ["csrc/*.c", "../../two.c"]
"""
NANOBIND = '#include <nanobind/nanobind.h>\nNB_MODULE(fused, m) { m.def("answer", [] { return 42; }); }'


@pytest.fixture
def installed(project):
    """The folder of another package, inside the project as a .venv would be."""
    declare(project, source=SOURCE)
    project.write("src/mypkg/opkiln.toml", TOML)
    project.write("csrc/more.c", '#include "../third_party/one.h"\nint more(void) { return ONE; }')
    project.write("two.c", "int more(void) { return 2; }")
    project.write("third_party/one.h", "#define ONE 1")
    far = '#define JOIN(a) <far/a.h>\n#include JOIN(value)\n#ifdef __riscv\n#include "elsewhere.h"\n#endif'
    for name, text in {"far.h": far, "value.h": "#define FAR 100", "elsewhere.h": "", "unread.h": ""}.items():
        project.write(f"third_party/far/include/far/{name}", text)
    project.write("third_party/far/LICENSE", "far's")
    site = project.root / ".venv/site"
    for name in ("lib.prefix/include/unread.h", "lib-1.dist-info/licenses/COPYING"):
        write(site / name, "")
    write(site / "lib.prefix/include/lib.h", "#define LIB 20")
    write(site / "lib-1.dist-info/METADATA", "Name: lib")
    write(site / "lib-1.dist-info/RECORD", "lib.prefix/include/lib.h,,\nlib-1.dist-info/licenses/COPYING,,")
    return site


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_wheel_has_what_was_read_with_its_licences_and_compiles_without_the_originals(
    project, installed, backend
):
    project.write("pyproject.toml", BACKENDS[backend])
    assert project.run(USE, PYTHONPATH=f"src:{installed}") == "121 build"

    wheel, stderr = build(project, PYTHONPATH=installed, OPKILN_PREBUILD="all")

    assert wheel, stderr
    with zipfile.ZipFile(wheel) as archive:
        copies = [
            name.partition("opkiln.included/")[2] for name in archive.namelist() if ".included/" in name
        ]
    assert sorted(copies) == [
        "index.json",
        "installed/lib.prefix/include/lib.h",
        "installed/lib.prefix/licenses/lib/COPYING",
        "project/csrc/more.c",
        "project/third_party/far/LICENSE",
        *(f"project/third_party/far/include/far/{name}.h" for name in ("elsewhere", "far", "value")),
        "project/third_party/one.h",
        "project/two.c",
    ]
    site = unpack(project, wheel)
    shutil.rmtree(project.root)
    two = "print(mypkg.ext.specialize('two').ops.answer())"
    assert project.run(f"{USE}; {two}", cwd=site, OPKILN_JIT=0).splitlines() == ["121 prebuilt", "122"]
    write(site / "mypkg/opkiln.included/installed/lib.prefix/include/lib.h", "#define LIB 30")
    assert project.run(USE, cwd=site) == "131 build"


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_sdist_has_the_projects_folder_and_not_the_installed_one(project, installed, backend):
    project.write("pyproject.toml", BACKENDS[backend])
    project.write(".gitignore", "third_party\n.venv")

    with tarfile.open(build(project, "sdist", PYTHONPATH=installed)[0]) as archive:
        names = archive.getnames()
        archive.extractall(project.folder, filter="data")

    assert not [name for name in names if "lib." in name]
    wheel, stderr = build(
        project, root=project.folder / "mypkg-1.0", PYTHONPATH=installed, OPKILN_PREBUILD="all"
    )
    assert wheel, stderr


def test_gather_sees_an_edit_to_a_header_that_is_copied(project, installed):
    project.write("pyproject.toml", BACKENDS["hatchling"] + "gather = 'build/prebuilt'")
    assert len(shipped(build(project, PYTHONPATH=installed)[0])) == 2
    assert len(shipped(build(project, PYTHONPATH=installed, OPKILN_PREBUILD="fused")[0])) == 2

    write(installed / "lib.prefix/include/lib.h", "#define LIB 30")

    assert shipped(build(project, PYTHONPATH=installed, OPKILN_PREBUILD="fused")[0]) == ["fused"]


@pytest.mark.parametrize(
    ("toml", "source", "said"),
    [
        ("", '#include "../../../third_party/far.h"', "Put its folder in 'include_dirs', and have"),
        ("cflags = ['-I../../third_party']", "#include <far.h>", "Put its folder in 'include_dirs'"),
        ("include_dirs = ['../../../beyond']", "#include <far.h>", "far.h, which is outside its project"),
        ("include_dirs = ['installed:absent/include']", "", "list that in [build-system] requires"),
        ("include_dirs = ['installed:../include']", "", "which no package of"),
    ],
)
def test_what_an_installed_copy_could_not_find_fails_the_wheel(project, toml, source, said):
    declare(project, toml, source=source)
    project.write("third_party/far.h", ""), write(project.folder / "beyond/far.h", "")

    wheel, stderr = build(project)

    assert not wheel and said in stderr


def test_a_nanobind_module_needs_no_framework_and_its_wheel_no_nanobind(project):
    folders = ["installed:nanobind/include", "installed:nanobind/ext/robin_map/include"]
    declare(project)
    project.write("src/mypkg/a.cpp", NANOBIND)
    project.write(
        "src/mypkg/opkiln.toml",
        f"[extensions.fused]\nframework = 'python'\ninclude_dirs = {folders}\ncflags = ['-O0']\n"
        "sources = ['a.cpp', 'installed:nanobind/src/nb_combined.cpp']",
    )

    site = unpack(project, build(project, OPKILN_PREBUILD="all")[0])

    code = f"import sys; sys.modules['nanobind'] = sys.modules['torch'] = None; {USE}"
    assert project.run(code, cwd=site) == "42 prebuilt"
    assert any(site.glob("mypkg/opkiln.included/installed/nanobind/**/LICENSE"))
    assert not any(site.rglob("eigen"))


def test_a_python_extension_without_a_module_is_refused(project):
    with pytest.raises(opkiln.LoadError, match=r'defines no Python module.*framework="ctypes"'):
        project.answer(framework="python").load()
