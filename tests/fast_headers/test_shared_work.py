"""What the sources of a build share, shown on a framework so small that it compiles in a moment."""

import subprocess

import pytest

import opkiln
from opkiln._base.settings import read_settings
from opkiln._cache.store import Store
from opkiln._fast_headers import bodies, pch
from opkiln._fast_headers.warm import warm
from opkiln._frameworks.ctypes import Adapter
from opkiln._frameworks.recipe import HeaderRecipe, Overlay, SupportRecipe
from opkiln._resolve import resolve
from opkiln._spec.request import Audience
from tests.support import clang, wait_until, write

LIBRARY = """
    #pragma once
    #ifndef TINY_STEP
    #define TINY_STEP 1
    #endif
    namespace tiny __attribute__((visibility("hidden"))) {
    inline int count() {
        static int calls = 0;
        return calls += TINY_STEP;
    }
    struct Made {
        explicit Made(int given) {
            value = given;
        }
        int value;
    };
    template <class T> [[deprecated]] int noticed(T) { return sizeof(T); }
    template <class T> int pending(T x) { return noticed(x); }
    inline int uses_pending() { return pending('x'); }
    }
"""
SUPPORT = "opkiln_support.cpp"


@pytest.fixture
def tiny(project, monkeypatch):
    """The project, with a framework whose umbrella header brings the library `tiny`."""
    include = project.folder / "include"
    write(include / "tiny/tiny.h", LIBRARY)
    write(include / "tiny/more.h", '#include "tiny.h"\n')
    for umbrella_header in ("umbrella.h", "second.h"):
        write(include / umbrella_header, "#pragma once\n#include <tiny/tiny.h>\n")
    lean = write(project.folder / "lean/unused.h", "").parent

    def recipe(adapter):
        functions = (("tiny.h", project.set_apart),)
        support = SupportRecipe(
            "tiny", "tiny.h", functions, "umbrella.h", "^tiny::", "TINY_", ("tiny.h", project.tested)
        )
        umbrella_headers = {"umbrella.h": "umbrella.h", "second.h": "second.h"}
        return HeaderRecipe((Overlay(str(lean), "^never$"),), umbrella_headers, (), "(?!)", "", support)

    project.set_apart, project.tested = ("count",), "TINY_STEP"
    monkeypatch.setattr(Adapter, "header_recipe", recipe)
    monkeypatch.setattr(Adapter, "include_dirs", lambda adapter: [str(include)])
    monkeypatch.setenv("OPKILN_JOBS", "1")
    return project


def load(project, files, before="", body="tiny::count()", name=None, **fields):
    for number in range(files):
        text = f'{before}\n#include <umbrella.h>\nextern "C" int f{number}() {{ return {body}; }}\n'
        project.write(f"{number}.cpp", text)
    name = name or project.folder.name  # an equal library of another test would share its counter
    return project.extension(name, [f"{number}.cpp" for number in range(files)], **fields).load()


def precompiled_uses(project):
    """Gives a function that lists the sources compiled with a precompiled header."""
    log = write(project.folder / "uses.log", "")
    project.before_each_compile(f'case "$*" in *prefix.h*) echo "${{source##*/}}" >> {log};; esac')
    return lambda: sorted(log.read_text().split())


@pytest.mark.parametrize("flags", [[], ["-flto"]])
def test_the_support_object_is_compiled_once_for_all_sources_edits_and_extensions(tiny, flags):
    ops = load(tiny, 2, cflags=flags)
    assert (ops.f0(), ops.f1(), ops.f0()) == (1, 2, 3)
    assert tiny.compiled() == ["0.cpp", "1.cpp", SUPPORT]

    assert load(tiny, 1, name="linked_again", cflags=flags).f0() == 1
    assert tiny.compiled() == []

    assert load(tiny, 1, body="tiny::count() + TEN", cflags=[*flags, "-DTEN=10", "-Wall"]).f0() == 11
    assert tiny.compiled() == ["0.cpp"]


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"before": "#define TINY_STEP 5"}, 5),
        ({"cflags": ["-O0"]}, 1),
        ({"body": "7"}, 7),
        ({"body": "8", "cflags": ["-g"]}, 8),
    ],
)
def test_no_support_object_where_it_would_differ_or_not_pay(tiny, options, first):
    assert load(tiny, 1, **options).f0() == first
    assert tiny.compiled() == ["0.cpp"]


def test_the_support_object_follows_the_flags(tiny):
    assert [load(tiny, 1, defines={"TINY_STEP": "MINE", "MINE": step}).f0() for step in ("2", "3")] == [2, 3]


def test_a_copy_of_the_library_that_appears_in_the_project_is_seen(tiny):
    assert load(tiny, 1, include_dirs=["vendor"]).f0() == 1

    tiny.write("vendor/tiny/tiny.h", LIBRARY.replace("TINY_STEP 1", "TINY_STEP 7"))

    assert load(tiny, 1, include_dirs=["vendor"]).f0() == 7


def test_the_first_sources_definition_wins_as_it_does_without_a_support_object(tiny):
    for name, before in (("a", ""), ("b", "#define TINY_STEP 5")):
        tiny.write(
            f"{name}.cpp",
            f'{before}\n#include <umbrella.h>\nextern "C" int {name}() {{ return tiny::count(); }}',
        )

    assert tiny.extension("order", ["a.cpp", "b.cpp"], cflags=["-fno-inline"]).ops.a() == 1


def test_a_damaged_copy_of_the_library_is_mended(tiny):
    load(tiny, 1)
    (copy,) = tiny.cached("trees/*/tiny/tiny.h")
    copy.write_text("#error damaged\n")

    assert load(tiny, 1, body="tiny::count() + 1").f0() == 2


def test_a_source_that_reaches_the_original_library_goes_without(tiny):
    original = tiny.folder / "include/tiny/more.h"
    tiny.write(
        "a.cpp",
        f'#include <umbrella.h>\n#include "{original}"\nextern "C" int f() {{ return tiny::count(); }}',
    )

    assert tiny.extension("original", ["a.cpp"]).load().f() == 1


def test_a_support_object_that_lacks_a_symbol_is_given_up_for_good(tiny, monkeypatch):
    monkeypatch.setenv("CXX", tiny.wrapper("clang", clang()))
    tiny.set_apart = ("Made",)

    assert load(tiny, 1, body="tiny::Made(4).value").f0() == 4
    assert tiny.compiled() == ["0.cpp", "0.cpp", SUPPORT]

    assert load(tiny, 1, body="tiny::Made(5).value").f0() == 5
    assert tiny.compiled() == ["0.cpp"]


@pytest.mark.parametrize(
    "text",
    [
        "template <class T>\nint f(T x) {\n    return 1;\n}\n",
        "#if A\ntemplate <class T>\n#endif\nint f() {\n    return 1;\n}\n",
        "int a;\n[[nodiscard]]\nint f() {\n    return 1;\n}\n",
        "int a;\nint f() {\n    if (a) {\n}\n    return 1;\n}\n",
        "int a;\nint f() {\n    return 1; }\nint g() {\n    return 2;\n}\n",
        "int a;\nint f() {\n#if A\n}\n#else\n}\n#endif\n",
        "int a;\nint f() {\n#define LATER 1\n}\n",
    ],
)
def test_a_definition_of_an_unforeseen_shape_stays(text):
    assert bodies.set_apart(text, "a.h", ["f"]) == f'#line 1 "a.h"\n{text}'


def test_messages_name_the_original_file_and_line():
    text = bodies.set_apart("int a;\ninline int f() {\n    return 1;\n}\n#error here\n", '/a "b".h', ["f"])

    said = subprocess.run(["g++", "-E", "-x", "c++", "-"], input=text, capture_output=True, text=True)

    assert "return 1" not in said.stdout
    assert said.stderr.startswith('/a "b".h:5:')


@pytest.mark.parametrize(("jobs", "files", "uses"), [(1, 3, 0), (1, 4, 4), (2, 6, 0), (2, 7, 4)])
def test_a_first_build_makes_a_header_if_enough_sources_share_it(tiny, monkeypatch, jobs, files, uses):
    tiny.use("gcc")
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    monkeypatch.setenv("OPKILN_JOBS", str(jobs))
    used = precompiled_uses(tiny)

    assert load(tiny, files, cflags=["-O0"]).f0() == 1

    assert len(tiny.cached("headers/*")) == bool(uses)
    assert len(used()) >= uses


def test_a_wheel_takes_no_header_and_no_object_made_with_one(tiny, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    load(tiny, 4, cflags=["-O0"])
    sources = tiny.compiled()
    request = tiny.extension("shipped", sources, cflags=["-O0"])._handle.request._replace(
        audience=Audience(wheel=True)
    )
    used = precompiled_uses(tiny)

    resolve(request, read_settings(), False)

    assert (tiny.compiled(), used()) == (sources, [])


def test_sources_with_different_umbrella_headers_share_the_common_one(tiny, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    used = precompiled_uses(tiny)
    for name, before in (("a", ""), ("b", ""), ("c", ""), ("d", "#include <second.h>\n")):
        tiny.write(f"{name}.cpp", f"{before}#include <umbrella.h>\n")

    tiny.extension("several", ["a.cpp", "b.cpp", "c.cpp", "d.cpp"]).build()

    assert used() == ["a.cpp", "b.cpp", "c.cpp", "d.cpp"]


@pytest.mark.parametrize("obstacle", ["small cache", "launcher", "macro", "failure"])
def test_a_first_build_goes_without_a_header(tiny, monkeypatch, obstacle):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "900M" if obstacle == "small cache" else "5G")
    if obstacle == "launcher":
        launcher = write(tiny.folder / "bin/distcc", '#!/bin/sh\nexec "$@"\n')
        launcher.chmod(0o755)
        monkeypatch.setenv("CXX", f"{launcher} g++")
    if obstacle == "failure":
        monkeypatch.setenv("CXX", refusing(tiny, "c++-header"))

    assert load(tiny, 4, before="#define TINY_STEP 1" if obstacle == "macro" else "").f0() == 1
    assert not tiny.cached("headers/*")


def refusing(project, word):
    script = write(
        project.folder / "bin/refusing", f'#!/bin/sh\ncase "$*" in *{word}*) exit 1;; esac\nexec g++ "$@"\n'
    )
    script.chmod(0o755)
    return project.wrapper("refuses", script)


@pytest.mark.parametrize("plugins", [True, False])
def test_gccs_header_holds_the_instantiations_if_gcc_has_plugins(tiny, monkeypatch, plugins):
    tiny.use("gcc")
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    if not plugins:
        monkeypatch.setenv("CXX", refusing(tiny, "-fplugin"))
    assert load(tiny, 4, body="tiny::uses_pending()", cflags=["-O0"]).f2() == 1
    (binary,) = tiny.cached("headers/*/prefix.h.gch")
    header = pch.Precompiled(str(binary.parent), [], []).flags("gcc")

    said = subprocess.run(
        [
            "g++",
            "-fPIC",
            "-fno-gnu-unique",
            "-Wsystem-headers",
            *header,
            "-fsyntax-only",
            "-x",
            "c++",
            "/dev/null",
        ],
        capture_output=True,
        text=True,
        check=True,
    )

    assert ("In instantiation of" in said.stderr) != plugins, said.stderr


def test_a_second_compile_has_a_header_made_in_the_background(tiny, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    used = precompiled_uses(tiny)
    load(tiny, 1)
    assert not tiny.cached("headers/*") and not tiny.cached("tmp/*"), "never for one source's first result"

    load(tiny, 1, body="tiny::count() + 1")
    wait_until(lambda: tiny.cached("headers/*/facts.json") and not tiny.cached("tmp/*"))

    assert load(tiny, 1, body="tiny::count() + 2").f0() == 3
    assert used() == ["0.cpp"]


def test_an_error_in_a_source_is_not_hidden_by_the_shared_work(tiny, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    monkeypatch.setenv("OPKILN_JOBS", "2")

    with pytest.raises(opkiln.BuildError, match=r"^\S*\d.cpp:2:.*oops"):
        load(tiny, 7, body="tiny::count() + oops")


@pytest.mark.parametrize(("tested", "is_rewritten"), [("TINY_STEP 1", True), ("TINY_STEP 2", False)])
def test_only_a_tested_version_of_the_library_is_rewritten(tiny, tested, is_rewritten):
    tiny.tested = tested

    assert load(tiny, 1).f0() == 1
    assert (SUPPORT in tiny.compiled()) == is_rewritten


def test_warm_serves_the_flags_of_a_recent_build_in_a_cache_that_has_no_header_yet(tiny):
    used = precompiled_uses(tiny)
    load(tiny, 1, cflags=["-O1"])

    made = warm(Store(str(tiny.cache)), read_settings(), defaults=False)
    load(tiny, 1, body="tiny::count() + 1", cflags=["-O1"])

    assert [is_new for _, is_new in made] == [True] and used() == ["0.cpp"]
