"""`opkiln audit LIBRARY --headers PATH`."""

import re
import subprocess
import sys

import pytest

from tests.audit.test_audit import TORCH, audit, command, shared
from tests.torch_builds import needs_torch_2_13

HEADER = """
    #pragma once
    #include <stddef.h>
    #define API __attribute__((visibility("default")))
    namespace lib {
    __attribute__((visibility("protected"))) int add(int, int);
    API int forgotten(size_t);
    API int never_written();
    int internal();
    API inline int small() { return 1; }
    API int defined_below();
    inline int defined_below() { return 1; }
    static int per_source();
    template <class T> API T generic(T);
    template <class T> struct API Box { T get(); };
    template <class T> T Box<T>::get() { return T(); }
    class API Shape {
     public:
      Shape();
      Shape(Shape &&) = default;
      Shape(int) = delete;
      virtual ~Shape();
      virtual int area() = 0;
      int sides() { return 3; }
      int colour() const;
      friend API bool operator==(const Shape &, const Shape &);
     private:
      Shape(const Shape &);
    };
    extern "C" { API int plain(void); }
    }
"""
SOURCE = """
    #include "include/api.h"
    namespace lib {
    int add(int a, int b) { return a + b; }
    Shape::Shape() {}
    Shape::~Shape() {}
    int plain(void) { return 1; }
    }
"""
REST = """
    namespace lib {
    int forgotten(size_t) { return 1; }
    int never_written() { return 1; }
    int Shape::colour() const { return 1; }
    bool operator==(const Shape &, const Shape &) { return true; }
    }
"""


def test_a_definition_that_never_saw_its_declaration_is_listed(project):
    header = project.write("include/api.h", HEADER)
    other = project.write("other.cpp", "namespace lib { int forgotten(unsigned long) { return 1; } }")
    library = shared(project, "api.cpp", SOURCE, other, "-fvisibility=hidden")

    report = audit(library, "--headers", header.parent)
    status, output, _ = command(library, "--headers", header.parent)

    assert {each["name"]: each["verdict"] for each in report["missing"]} == {
        "lib::forgotten(unsigned long)": "hidden",
        "lib::never_written()": "undefined",
        "lib::Shape::colour() const": "undefined",
        "lib::operator==(lib::Shape const&, lib::Shape const&)": "undefined",
    }
    assert status == 1
    assert f"lib::forgotten(unsigned long)  [{header}:6]" in output
    assert "Include the declaring header" in output
    assert "exports 4 of the 8 functions" in output


def test_a_library_that_keeps_its_promises_passes(project):
    header = project.write("include/api.h", HEADER)
    library = shared(project, "api.cpp", SOURCE + REST, "-fvisibility=hidden", "-s")

    report = audit(library, "--headers", header.parent)

    assert (report["checked"], report["missing"]) == (8, [])


def test_a_c_library_that_marks_nothing_has_every_function_checked(project):
    header = project.write(
        "include/c.h", "int one(void);\nint two(int *restrict);\nstatic inline int three(void) { return 3; }"
    )
    library = shared(project, "c.c", "int one(void) { return 1; }", "-s")

    report = audit(library, "--headers", header)

    assert (report["checked"], report["marked"]) == (2, False)
    assert [(each["name"], "stripped" in each["evidence"][0]) for each in report["missing"]] == [
        ("two", True)
    ]


def test_options_reach_the_parser_and_other_folders_do_not_count(project):
    project.write("third/party.h", "int theirs();")
    header = project.write(
        "include/api.h", "#include <party.h>\nint one();\n#if LEVEL > 1\nint two();\n#endif"
    )
    arguments = (shared(project, "api.cpp", "int one() { return 1; }"), "--headers", header.parent)

    status, _, errors = command(*arguments)
    assert (status, errors.count("\n")) == (1, 1)
    assert "'party.h' file not found. Give the -I" in errors

    arguments += (f"-I{project.root}/third",)
    assert audit(*arguments, "--std", "c++17")["missing"] == []
    assert [each["name"] for each in audit(*arguments, "-DLEVEL=2")["missing"]] == ["two()"]


def test_headers_that_clash_are_read_apart_and_a_broken_one_fails_the_check(project):
    project.write("include/a.h", "struct S {};\nint one();")
    project.write("include/b.h", "struct S {};\nint two();")
    broken = project.write("include/c.h", "Unknown three();")

    report = audit(shared(project, "api.cpp", "int one() { return 1; }"), "--headers", broken.parent)

    assert [each["name"] for each in report["missing"]] == ["two()"]
    assert list(report["unparsed"]) == [str(broken)]


def test_no_headers_no_libclang_and_wrong_usage_name_the_remedy(project, monkeypatch):
    library = shared(project, "api.c", "")
    assert "there is no header at" in command(library, "--headers", project.root)[2]

    monkeypatch.setitem(sys.modules, "clang", None)
    assert "pip install '.[audit]'" in command(library, "--headers", project.write("a.h", ""))[2]

    for arguments in ([library, "-DX"], ["a.whl", "--headers", "."]):
        with pytest.raises(SystemExit, match="2"):
            command(*arguments)


@needs_torch_2_13
def test_torch_exports_all_of_its_cpu_functions():
    folder = TORCH.parent / "include" / "ATen"
    declared = sum(
        len(re.findall(r"(?m)^TORCH_API ", path.read_text())) for path in folder.glob("ops/*_cpu_dispatch.h")
    )

    report = audit(TORCH / "libtorch_cpu.so", "--headers", folder / "CPUFunctions.h")

    assert report["checked"] > declared > 1000
    assert report["missing"] == []


@needs_torch_2_13
def test_the_meta_functions_that_torch_hides_are_listed_and_nm_agrees():
    library = TORCH / "libtorch_cpu.so"
    table = subprocess.run(["nm", "--no-sort", library], capture_output=True, check=True).stdout
    local = {name.decode() for name in re.findall(rb" t (_ZN2at4meta\w+)\n", table)}

    report = audit(library, "--headers", TORCH.parent / "include" / "ATen" / "MetaFunctions.h")

    assert {each["verdict"] for each in report["missing"]} == {"hidden"}
    assert {each["subject"] for each in report["missing"]} <= local
