"""`opkiln explain`, `opkiln doctor` and the compile database."""

import json
import re
import subprocess

import pytest

from tests.support import clang

TOML = "[extensions.answer]\nframework = 'ctypes'\nsources = ['*.c']\n"


def explain(project, **variables):
    (entry,) = json.loads(project.command("explain", ".", "--json", **variables).stdout)["extensions"]
    return entry


@pytest.fixture
def built(project):
    project.answer()
    project.write("opkiln.toml", TOML)
    assert "this cache has seen no build of it" in project.command("explain", ".").stdout
    assert project.command("build", ".").returncode == 0


def test_explain_names_the_library_that_would_load(project, built):
    entry = explain(project)

    assert (entry["origin"], entry["changes"], entry["turned_down"]) == ("cache", [], [])
    assert project.command("explain", ".").stdout.splitlines() == [
        "answer: would load from the cache",
        f"  {entry['library']}",
    ]


@pytest.mark.parametrize(
    ("name", "text", "variables", "change"),
    [
        ("value.h", "#define VALUE 2", {}, "{root}/value.h changed"),
        ("answer.c", "", {}, "{root}/answer.c changed"),
        ("more.c", "", {}, "{root}/more.c was added"),
        ("opkiln.toml", TOML + "cflags = ['-g']", {}, 'cflags changed from [] to ["-g"]'),
        ("unrelated", "", {"CFLAGS": "-O1"}, 'CFLAGS changed from [] to ["-O1"]'),
        ("../bin/cc", "#!/bin/sh\nexec cc", {}, "{folder}/bin/cc is not the program that built it"),
    ],
)
def test_explain_names_the_very_cause_of_a_rebuild(project, built, name, text, variables, change):
    project.write(name, text)

    entry = explain(project, **variables)

    assert (entry["origin"], entry["changes"]) == (
        "build",
        [change.format(root=project.root, folder=project.folder)],
    )


def test_explain_names_a_changed_framework_version(project):
    import torch

    project.answer()
    project.write("opkiln.toml", TOML.replace("ctypes", "torch"))
    assert project.command("build", ".").returncode == 0
    project.write("torch/__init__.py", "")
    project.write("torch/version.py", "__version__ = '2.99.0'")

    (change,) = explain(project)["changes"]

    assert change.startswith("framework changed") and torch.__version__ in change and "2.99.0" in change


def test_doctor_shows_what_is_where_and_fails_on_a_problem(project, built):
    done = project.command("doctor", ".", "--json")
    checks = {(row["section"], row["name"]): row for row in json.loads(done.stdout)["checks"]}

    assert done.returncode == 0
    assert re.match(r"(gcc|.*Clang) \d+", checks["compilers", "C++"]["detail"])
    assert checks["frameworks", "torch"]["state"] == checks["extensions", "answer"]["state"] == "ok"

    done = project.command("doctor", CUDA_HOME="/nowhere", CXX="absent")
    problems = [line.split("problem")[1].strip() for line in done.stdout.splitlines() if " problem " in line]
    assert (
        done.returncode == 1
        and "'absent', named by CXX" in problems[0]
        and problems[1] == "no nvcc (/nowhere)"
    )


@pytest.mark.parametrize(
    "way", ["sources = ['src/a.cpp']\npublic_headers = ['include/api.h']", "cmake = { target = 'a' }"]
)
def test_clangd_accepts_the_compile_database(project, way):
    project.write(
        "opkiln.toml",
        f"[extensions.a]\nframework = 'jax'\ninclude_dirs = ['include']\ndefines = {{ TEXT = '\"a b\"' }}\n{way}",
    )
    lists = "project(a CXX)\nadd_library(a SHARED src/a.cpp)\ntarget_include_directories(a PRIVATE ${OPKILN_INCLUDE_DIRS})"
    project.write("CMakeLists.txt", f"cmake_minimum_required(VERSION 3.18)\n{lists}")
    project.write(
        "include/api.h",
        '#pragma once\n#if __has_include("a_export.h")\n#include "a_export.h"\n#endif\nint f();',
    )
    source = project.write(
        "src/a.cpp",
        '#include <api.h>\n#include "xla/ffi/api/c_api.h"\nint f() { return sizeof(TEXT) + XLA_FFI_API_MAJOR; }',
    )

    def check():
        return subprocess.run(
            [clang("clangd"), f"--check={source}", "--check-locations=false"], capture_output=True, text=True
        )

    assert check().returncode != 0

    assert project.command("build", ".", "--compile-commands", "compile_commands.json").returncode == 0
    assert check().returncode == 0, check().stderr


def test_explain_blames_a_changed_dependency(project, built):
    project.write(
        "opkiln.toml",
        TOML + "[extensions.user]\nframework = 'ctypes'\nsources = ['u.cpp']\ndepends = ['answer']",
    )
    project.write("u.cpp", "")
    assert project.command("build", ".").returncode == 0
    project.answer(2)

    (entry,) = json.loads(project.command("explain", ".", "user", "--json").stdout)["extensions"]

    assert entry["changes"] == ["the dependency answer must be compiled"]
