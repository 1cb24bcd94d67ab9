"""One precompiled header serves this whole file, and the tests of torch's loader that need its headers."""

import json

import pytest

import opkiln
from opkiln._builder.scan import Scanner
from opkiln._fast_headers.prefix import Prefix
from opkiln._frameworks.torch.headers import RECIPE
from opkiln.compat import torch as compat
from tests.support import clang

SCALE = """
    #include <stdio.h>
    #include <torch/extension.h>
    #include "factor.h"
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("scale", [](torch::Tensor x) {{ return x * {}; }}); }}
"""


def load(project, name, level=("-O1",), **arguments):
    flags = [*level, *arguments.pop("extra_cflags", ())]
    return compat.load(name, [project.root / "scale.cpp"], extra_cflags=flags, **arguments)


def flags_of_next_compile(project, name, **arguments):
    """Stops the compile, which would take long without the precompiled header."""
    project.before_each_compile('echo "flags: $*"; exit 1')
    try:
        with pytest.raises(opkiln.BuildError, match="flags: ") as caught:
            load(project, name, **arguments)
    finally:
        project.before_each_compile("")
    return str(caught.value).splitlines()[0]


@pytest.fixture(scope="module")
def project(shared_project):
    """Four sources for one job, so that their first build makes the header."""
    project = shared_project
    project.use("gcc")  # clang has a test of its own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPKILN_CACHE_SIZE", "5G")
        project.write("factor.h", "#define FACTOR 2\n")
        project.write("scale.cpp", SCALE.format("FACTOR"))
        other = "#include <torch/extension.h>\nusing py::handle;\n"
        others = [project.write(name, other) for name in ("b.cpp", "c.cpp", "d.cpp")]
        patch.setenv("OPKILN_JOBS", "1")
        compat.load("scale", [project.root / "scale.cpp", *others], extra_cflags=["-O1"])
        assert project.compiled() == ["b.cpp", "c.cpp", "d.cpp", "opkiln_support.cpp", "scale.cpp"]
        assert project.cached("headers/*")
        yield project


def test_a_rebuild_uses_it_and_still_sees_a_header_edit(project):
    import torch

    project.write("scale.cpp", SCALE.format("FACTOR"))
    project.write("factor.h", "#define FACTOR 5\n")
    project.before_each_compile('exec g++ "$@" -H 2> "$TMPDIR/../../../../read.txt"')

    assert load(project, "scale", extra_cflags=["-DUNHEARD_OF=1", "-Wall"]).scale(torch.ones(1)).item() == 5

    read = (project.folder / "read.txt").read_text()
    assert read.startswith("! ") and "ATen/ops" not in read, "gcc marks a header that it accepted with '!'"
    project.write("factor.h", "#define FACTOR 6\n")
    assert "prefix.h" in flags_of_next_compile(project, "scale", extra_cflags=["-DUNHEARD_OF=1", "-Wall"])


def test_warm_reports_it(project):
    done = project.command("warm", "--recent", "--json", OPKILN_CACHE_SIZE="5G")

    assert done.returncode == 0, done.stderr
    assert {(entry["headers"][0], entry["made"]) for entry in json.loads(done.stdout)["precompiled"]} == {
        ("torch/extension.h", False)
    }


@pytest.mark.parametrize(
    "flag", ["-O2", "-fvisibility=hidden", "-DNDEBUG", "-fopenmp", "-std=c++23", "-include cmath"]
)
def test_it_is_not_used_under_flags_that_could_change_it(project, flag):
    project.write("scale.cpp", SCALE.format("7"))

    assert "prefix.h" not in flags_of_next_compile(project, "scale", extra_cflags=[flag])


def test_it_is_not_used_after_a_macro_that_the_headers_mention(project):
    project.write("scale.cpp", "#define NDEBUG\n" + SCALE.format("7"))
    assert "prefix.h" not in flags_of_next_compile(project, "scale")

    project.write("scale.cpp", "#ifdef __cpp_lib_optional\n#define MINE\n#endif\n" + SCALE.format("7"))
    assert "prefix.h" not in flags_of_next_compile(project, "scale")

    project.write(
        "scale.cpp",
        "#if !_WIN32 && __cplusplus\n#define MY_OWN __attribute__((weak))\n#endif\n" + SCALE.format("7"),
    )
    assert "prefix.h" in flags_of_next_compile(project, "scale")


def test_it_is_not_used_where_the_project_shadows_one_of_its_headers(project):
    project.write("scale.cpp", SCALE.format("8"))
    folder = project.write("include/other.h", "").parent
    assert "prefix.h" in flags_of_next_compile(project, "scale", extra_include_paths=[folder])

    project.write("include/c10/util/irange.h", "#include_next <c10/util/irange.h>\n")
    assert "prefix.h" not in flags_of_next_compile(project, "scale", extra_include_paths=[folder])


def test_load_inline_binds_functions_as_torch_does(project):
    import torch

    sources = [
        'torch::Tensor twice(torch::Tensor x) { TORCH_CHECK_INDEX(x.dim(), "no axis"); return x * 2; }'
    ]

    project.compiled()

    module = compat.load_inline(
        "inlined", sources, functions={"twice": 'Says "two"\nand \\ é'}, extra_cflags=["-O1"]
    )

    assert project.compiled() == ["main.cpp"], "another extension's support object serves"
    assert module.twice(torch.ones(1)).item() == 2
    assert 'Says "two"\nand \\ é' in module.twice.__doc__
    assert module.__name__ == "inlined"
    assert len(sources) == 1, "the caller's list is left alone"
    with pytest.raises(IndexError, match="no axis"):
        module.twice(torch.tensor(1))
    with pytest.raises(TypeError, match=r"twice\(\): incompatible function arguments"):
        module.twice("text")


def test_an_error_inside_a_torch_template_leads_with_the_users_line(project):
    source = project.write(
        "scale.cpp",
        """
        #include <torch/extension.h>
        struct Opaque {};
        void use() { py::gil_scoped_release release; c10::Join(",", Opaque{}); }
        """,
    )

    with pytest.raises(opkiln.BuildError) as caught:
        load(project, "scale", extra_cflags=["-Wfatal-errors"])

    assert str(caught.value).startswith(f"{source}:3: error: 'const struct Opaque' has no member")


def test_a_garbled_one_is_passed_over(project):
    project.write("scale.cpp", SCALE.format("9"))
    (binary,) = project.cached("headers/*/prefix.h.gch")
    with open(binary, "r+b") as file:
        file.seek(10_000_000)
        original = file.read(8)
        file.seek(10_000_000)
        file.write(b"garbled!")
        file.flush()

        assert "prefix.h" not in flags_of_next_compile(project, "scale")

        file.seek(10_000_000)
        file.write(original)


def test_warm_serves_clang_and_a_first_build(project, monkeypatch):
    import torch

    monkeypatch.setenv("CXX", project.wrapper("clang", clang()))
    project.write("scale.cpp", SCALE.format("11"))
    assert "-include-pch" not in flags_of_next_compile(project, "clang_scale", level=())

    done = project.command("warm", CXX=project.wrapper("clang", clang()), OPKILN_CACHE_SIZE="5G")

    assert done.returncode == 0 and done.stdout.count("made") >= 2, done.stderr
    assert "-include-pch" in flags_of_next_compile(project, "clang_scale", level=())
    project.compiled()
    project.before_each_compile('case "$*" in *-include-pch*|*opkiln_support*) ;; *) exit 1;; esac')
    ops = project.extension("clang_scale", ["scale.cpp"], framework="torch").load()
    assert ops.scale(torch.ones(1)).item() == 11
    assert project.compiled() == ["opkiln_support.cpp", "scale.cpp"]


@pytest.mark.parametrize(
    ("text", "umbrella_headers", "macros"),
    [
        ("// note\n/* more */\n#include <torch/extension.h>\nint x;", ["torch/extension.h"], set()),
        ('\ufeff#include <vector>\r\n#include "torch/torch.h"\r\n', ["torch/extension.h"], set()),
        ("#ifdef P\n#include <Python.h>\n#endif\n#include <torch/script.h>", ["torch/script.h"], {"P"}),
        ("#define V A\n#if V\n#endif\n#include <ATen/ATen.h>", ["ATen/ATen.h"], {"V", "A"}),
        ('#include "own.h"\n#include <ATen/ATen.h>', ["torch/script.h", "ATen/ATen.h"], {"OWN_H"}),
        ("#ifndef A\n#define B 1\n#endif\n#include <torch/extension.h>", ["torch/extension.h"], {"A", "B"}),
        ("#ifdef X\n#include <torch/extension.h>\n#endif", [], set()),
        ("using namespace std;\n#include <torch/extension.h>", [], set()),
        ("#pragma pack(1)\n#include <torch/extension.h>", [], set()),
        ("#include <Eigen/Core>\n#include <torch/extension.h>", [], set()),
        ("#include HEADER\n#include <torch/extension.h>", [], set()),
        ("/*\n#include <torch/extension.h>\n*/", [], set()),
    ],
)
def test_what_may_come_before_it(tmp_path, text, umbrella_headers, macros):
    (tmp_path / "own.h").write_text("#ifndef OWN_H\n#define OWN_H\n#include <torch/script.h>\n#endif\n")
    (tmp_path / "a.cpp").write_bytes(text.encode())

    prefix = Prefix(Scanner([]), str(tmp_path / "a.cpp"), RECIPE.umbrella_headers)

    assert (prefix.umbrella_headers, prefix.defined | prefix.tested) == (umbrella_headers, macros)
