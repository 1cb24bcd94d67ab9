"""Builds of C++ sources that are sliced."""

import json
import re
import shutil
import subprocess

import pytest

import opkiln
from tests.contents import exported_symbols
from tests.fast_headers.library import API, write_library
from tests.support import program, wait_until

# Each compile leaves its arguments, and the text that it was given.
SPY = 'echo "$*" > {0}/arguments; cp "$source" {0}/text'


@pytest.fixture
def project(shared_project):
    """The tests share a cache, so that the slicer is built once."""
    shared_project.fields = write_library(shared_project)
    shared_project.use("gcc")
    shared_project.before_each_compile(SPY.format(shared_project.folder))
    shared_project.compiled()
    return shared_project


def declare(project, name, statement, before="", **fields):
    text = f'#include <big/all.h>\n{before}\nextern "C" int answer() {{\n  {statement};\n}}\n'
    return project.extension(name, [project.write(f"{name}.cpp", text)], **project.fields, **fields)


def seen(project, what):
    return (project.folder / what).read_text()


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_the_compiler_reads_only_what_is_used_and_exports_the_same(project, monkeypatch, family):
    project.use(family)
    extension = declare(project, f"used_{family}", "return big::twice(big::line()) + 100 * __LINE__")

    sliced = extension.build()

    assert extension.load().answer() == 412 and len(project.compiled()) == 1
    assert "twice" in seen(project, "text") and not re.search("thrice|unused", seen(project, "text"))
    monkeypatch.setenv("OPKILN_FAST_HEADERS", "0")
    assert exported_symbols(extension.build()) == exported_symbols(sliced) == {"T answer", "T _Z8exportedv"}
    assert len(project.compiled()) == 1 and seen(project, "text").startswith("#include")


def test_an_edit_to_the_library_is_seen(project):
    extension = declare(project, "edited", "return big::twice(5)")
    assert extension.load().answer() == 10

    project.write("third_party/big/api.h", API.replace("2 * n", "4 * n"))

    assert extension.load().answer() == 20


def test_a_slicer_that_is_for_another_machine_leaves_the_source_whole(project, monkeypatch, caplog):
    script = '#!/bin/sh\nfor last; do :; done\ncase $last in */slicer) install "$0.foreign" "$last";; *) exec g++ "$@";; esac'
    project.write("cross-g++.foreign", "no program of this machine")
    project.write("cross-g++", script).chmod(0o755)
    monkeypatch.setenv("CXX", str(project.root / "cross-g++"))

    assert declare(project, "crossed", "return big::twice(5)").load().answer() == 10
    assert "does not run here" in caplog.text


def test_a_slice_that_fails_is_compiled_whole_and_that_is_remembered(project, capfd):
    assert declare(project, "guess", "return big::total(other::Item())").load().answer() == 5
    assert len(project.compiled()) == 2 and "guess.cpp again unsliced" in capfd.readouterr().err

    assert declare(project, "guess", "return big::total(other::Item()) + 1").load().answer() == 6
    assert len(project.compiled()) == 1


def test_a_slice_that_fails_to_link_is_compiled_whole_and_that_is_remembered(project, capfd):
    alias = 'int alias() asm("_ZL6helperv"); asm(".hidden _ZL6helperv");'

    assert declare(project, "link", "return alias()", alias, cflags=["-O0"]).load().answer() == 6
    assert len(project.compiled()) == 2 and "the linker misses a definition" in capfd.readouterr().err

    assert declare(project, "link", "return alias() + 1", alias, cflags=["-O0"]).load().answer() == 7
    assert len(project.compiled()) == 1


@pytest.mark.parametrize(
    ("statement", "line", "message"),
    [
        ("return big::twise(1)", 4, "twise"),
        ("return big::twice(1) + big::twise(1)", 4, "twise.*did you mean"),
        ("return other::Item().sise", 4, "no member named 'sise'"),
        ("return 1 +", 4, "expected"),
        ("if (1) { return 1", 5, "expected"),
        ("return big::twice(1, 2)", 4, "too many arguments"),
        ("CHECK(1 <\n nothing)", 5, "nothing"),
    ],
)
@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_a_typo_costs_one_compile_and_names_its_line(project, family, statement, line, message):
    project.use(family)

    with pytest.raises(opkiln.BuildError, match=rf"^\S*typo.cpp:{line}:.*{message}"):
        declare(project, "typo", statement).load()

    assert project.compiled() == ["typo.cpp"]


def test_an_error_that_is_built_again_unchanged_is_confirmed_by_the_whole_text(project, capfd):
    def is_confirmed():
        with pytest.raises(opkiln.BuildError, match="oops"):
            declare(project, "again", "return oops").load()
        is_whole = seen(project, "text").startswith("#include")
        assert is_whole == ("again.cpp unsliced" in capfd.readouterr().err)
        return is_whole

    assert not is_confirmed() and is_confirmed()
    assert declare(project, "again", "return big::twice(4)").load().answer() == 8
    assert not is_confirmed()


def test_an_error_in_the_library_is_shown_at_once_and_confirmed_by_the_whole_text(project, capfd):
    with pytest.raises(opkiln.BuildError, match=r"^\S*api.h:9:.*size"):
        declare(project, "inner", "return big::size_of(1)").load()

    assert len(project.compiled()) == 2 and "request for member 'size'" in capfd.readouterr().err


def test_debug_information_names_the_original_lines(project, monkeypatch):
    def lines():
        listing = subprocess.check_output(["objdump", "--dwarf=decodedline", extension.build()], text=True)
        return set(re.findall(r"(?m)^(\S+) +(\d+) +0x", listing))

    extension = declare(project, "debugged", "return big::twice(helper())", cflags=["-O0", "-g"])
    sliced = lines()
    monkeypatch.setenv("OPKILN_FAST_HEADERS", "0")

    assert sliced == lines() and {("api.h", "4"), ("debugged.cpp", "4")} <= sliced


def test_a_flag_that_needs_the_whole_text_gets_it(project):
    library = declare(project, "kept", "return 1", cflags=["-fkeep-inline-functions"]).build()

    assert b"thrice" in library.read_bytes()


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_edits_use_a_head_that_was_precompiled_in_the_background(project, monkeypatch, family):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    project.use(family)
    name, headers = f"edits_{family}", len(project.cached("headers/*"))

    def after(statement, before=""):
        answer = declare(project, name, statement, before).load().answer()
        return answer, "head.h" in seen(project, "arguments")

    def warm():
        done = project.command("warm", "--recent", "--json", OPKILN_CACHE_SIZE="5G")
        return json.loads(done.stdout)["precompiled"][0]["headers"]

    assert after("return big::twice(1)") == (2, False)
    wait_until(lambda: len(project.cached("headers/*")) > headers)
    assert warm() == [f"{project.root}/{name}.cpp"]
    assert after("return big::twice(2)") == (4, True)
    assert after("return big::thrice(2)") == (6, False), "it needs more of the library"
    warm()
    assert after("return big::twice(3)") == (6, True), "what an earlier edit needed stays"

    project.write("third_party/big/api.h", API.replace("2 * n", "4 * n"))
    assert after("return big::twice(4)")[0] == 16
    warm()
    for header in project.cached("headers/*/*.gch"):
        header.write_bytes(b"damaged")
    assert after("return big::twice(5)")[0] == 20


def test_a_launchers_cache_serves_a_slice(project, monkeypatch, tmp_path):
    for name, value in {"OPKILN_LAUNCHER": program("ccache"), "CCACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    extension = declare(project, "launched", "return big::twice(4)")

    assert extension.load().answer() == 8
    assert len(project.compiled()) == 1 and ".ii" in seen(project, "arguments")
    shutil.rmtree(project.cache / "v1/manifests")
    extension.build()
    assert project.compiled() == []


def test_the_sources_of_a_cmake_project_are_sliced(project):
    lists = """
        cmake_minimum_required(VERSION 3.20)
        project(sliced CXX)
        add_library(sliced SHARED sliced.cpp)
        target_include_directories(sliced PRIVATE third_party)
    """
    project.write("CMakeLists.txt", lists)
    extension = project.extension("sliced", cmake={"target": "sliced"})

    declare(project, "sliced", "return big::twice(4)")
    assert extension.load().answer() == 8
    assert "twice" in seen(project, "text") and "unused" not in seen(project, "text")

    project.write("third_party/big/api.h", API.replace("2 * n", "4 * n"))
    assert extension.load().answer() == 16

    declare(project, "sliced", "return oops")
    with pytest.raises(opkiln.BuildError, match=r"^\S*sliced.cpp:4:.*oops"):
        extension.load()

    declare(project, "sliced", "return big::total(other::Item())")
    assert extension.load().answer() == 5


def test_a_slice_gives_the_same_bytes_in_any_folder(project, tmp_path):
    extension = declare(project, "moved", "return big::twice(4)", cflags=["-g"])
    root = shutil.copytree(project.root, tmp_path / "elsewhere")
    moved = project.extension("moved", ["moved.cpp"], root=root, cflags=["-g"], **project.fields)

    assert extension.build().read_bytes() == moved.build(force=True).read_bytes()
