"""Each verdict on a case built for real, and held against what the dynamic linker does."""

import contextlib
import ctypes
import importlib.util
import io
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import sysconfig
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import opkiln
from opkiln._audit import explain_link, explain_load
from opkiln._cli import main
from tests.support import clang, program, python_module
from tests.torch_builds import needs_cpu_build

TORCH = Path(importlib.util.find_spec("torch").origin).parent / "lib"
ORIGIN = "-Wl,-rpath,$ORIGIN"
OLD_ABI = "-D_GLIBCXX_USE_CXX11_ABI=0"
# <string> would double the time of these tests, and a declaration is enough for the mangling.
STRING = "#include <bits/stringfwd.h>\n"
CALLS_F = "int f(void);\nint answer(void) { return f(); }"
DEFINES_F = "int f(void) { return 1; }"


def shared(project, source, code, *flags, name=None, compiler="gcc"):
    """Makes libSTEM.so beside the source, and may link to the others there."""
    path = project.write(source, code)
    library = path.with_name(name or f"lib{path.stem}.so")
    argv = [
        compiler,
        "-shared",
        "-fPIC",
        path,
        "-o",
        library,
        f"-L{path.parent}",
        "-Wl,--no-as-needed",
        *flags,
    ]
    subprocess.run(argv, check=True)
    return library


def command(*arguments):
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = main(["audit", *map(str, arguments)])
    return status, output.getvalue(), errors.getvalue()


def audit(*arguments):
    status, output, errors = command(*arguments, "--json")
    assert not errors
    report = json.loads(output)
    assert status == bool(report.get("problems") or report.get("missing") or report.get("unparsed"))
    return report


def really_loads(library, first="", **environment):
    code = f"import ctypes, os, sys\n{first}\nctypes.CDLL(sys.argv[1], os.RTLD_NOW)"
    argv = [sys.executable, "-S", "-c", code, library]
    return subprocess.run(argv, env=os.environ | environment, capture_output=True).returncode == 0


def problem(library):
    """The only one, of a library that does fail to load."""
    assert not really_loads(library)
    (finding,) = audit(library)["problems"]
    return finding | {"evidence": "\n".join(finding["evidence"])}


def assert_fine(library):
    assert really_loads(library)
    report = audit(library)
    assert (report["problems"], report["warnings"]) == ([], [])


def load_error(project, sources, **fields):
    for name, code in sources.items():
        project.write(name, code)
    with pytest.raises((opkiln.LoadError, opkiln.BuildError)) as caught:
        project.extension("user", list(sources), **fields).load()
    return caught.value


CASES = {
    "hidden": (
        ("dep.cpp", '__attribute__((visibility("hidden"))) int twice(int x) { return 2 * x; }'),
        ("user.cpp", "int twice(int);\nint answer() { return twice(1); }"),
        ["Defined, but hidden or local", "twice(int)", "libdep.so defines it", 'visibility("default")'],
    ),
    "abi": (
        ("dep.cpp", STRING + "namespace n { int size(const std::string &) { return 1; } }"),
        ("user.cpp", f"#define _GLIBCXX_USE_CXX11_ABI 0\n{STRING}"
                     "namespace n { int size(const std::string &); }\nauto *p = n::size;"),
        ["other libstdc++ ABI", "n::size(std::string const&)", "has n::size(std::__cxx11::string const&)", OLD_ABI],
    ),
    "signature": (
        ("dep.cpp", "struct S { int scale(long, bool) const; };\nint S::scale(long, bool) const { return 1; }"),
        ("user.cpp", "struct S { int scale(long) const; };\nint answer() { return S().scale(1); }"),
        ["another signature", "  S::scale(long) const", "libdep.so has S::scale(long, bool) const"],
    ),
    "c-definition": (
        ("dep.c", "int twice(int x) { return 2 * x; }"),
        ("user.cpp", "int twice(int);\nint answer() { return twice(1); }"),
        ["C linkage on one side", "twice(int)", "has twice with C linkage", 'extern "C" on the declaration'],
    ),
    "c++-definition": (
        ("dep.cpp", "int twice(int x) { return 2 * x; }"),
        ("user.c", "int twice(int);\nint answer(void) { return twice(1); }"),
        ["C linkage on one side", "has twice(int) with C++ linkage", 'extern "C" on the definition'],
    ),
    "source-left-out": (
        ("dep.c", DEFINES_F),
        ("user.cpp", "namespace mine { int read(int); }\nint answer() { return mine::read(1); }"),
        ["Declared, and defined nowhere", "mine::read(int)", "'sources'"],
    ),
    "template": (
        ("dep.cpp", "template <class T> T half(T x) { return x / 2; }\ntemplate double half(double);"),
        ("user.cpp", "template <class T> T half(T);\nfloat answer() { return half(1.f); }"),
        ["defined nowhere", "float half<float>(float)", "has double half<double>(double)", "instantiate it"],
    ),
    "not-linked": (
        ("dep.c", DEFINES_F),
        ("user.c", "int far_away(void);\nint answer(void) { return far_away(); }"),
        ["In a library that was not linked", "far_away", "libspare.so exports it", "add 'spare' to 'libraries'"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("failure", [opkiln.LoadError, opkiln.BuildError])
@pytest.mark.parametrize("case", CASES)
def test_the_exception_gives_verdict_evidence_and_remedy(project, case, failure):
    (source, code), user, expected = CASES[case]
    shared(project, f"lib/{source}", code)
    if case == "not-linked":
        shared(project, "lib/spare.c", "int far_away(void) { return 1; }")
    flags = ["-Wl,--no-as-needed", *(["-Wl,-z,defs"] if failure is opkiln.BuildError else [])]

    error = load_error(project, dict([user]), libraries=["dep"], library_dirs=["lib"], ldflags=flags)

    assert type(error) is failure
    assert [text for text in expected if text not in str(error)] == []


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("static int twice(int x) { return x; }", "Take `static` off"),
        ("namespace { int twice(int x) { return x; } }", "unnamed namespace"),
        ("int twice(long x) { return x; }", "Make the declaration and the definition agree"),
        ('extern "C" int twice(int x) { return x; }', "with C linkage"),
    ],
)
def test_a_mismatch_between_two_sources_is_explained(project, definition, expected):
    sources = {
        "a.cpp": "int twice(int);\nint answer() { return twice(1); }",
        "b.cpp": f"{definition}\nauto *p = twice;",
    }

    assert expected in str(load_error(project, sources))


def test_a_failed_link_names_the_source_under_gold_too(project):
    sources = {
        "a.cpp": "int twice(int);\nint answer() { return twice(1); }",
        "b.c": "int twice(int x) { return x; }",
    }

    error = load_error(project, sources, ldflags=["-fuse-ld=gold", "-Wl,-z,defs"])

    assert "twice(int)  [a.cpp]\n    b.c has twice with C linkage" in str(error)


def test_a_failed_link_looks_into_static_libraries(project):
    source = project.write("lib/dep.cpp", STRING + "std::string *name(std::string &s) { return &s; }")
    subprocess.run(["gcc", "-fPIC", OLD_ABI, "-c", source], cwd=source.parent, check=True)
    subprocess.run(["ar", "rc", "libdep.a", "dep.o"], cwd=source.parent, check=True)
    sources = {"a.cpp": STRING + "std::string *name(std::string &);\nauto *p = name;"}

    error = load_error(project, sources, libraries=["dep"], library_dirs=["lib"], ldflags=["-Wl,-z,defs"])

    assert "libdep.a has name(std::string&)" in str(error)
    assert "-D_GLIBCXX_USE_CXX11_ABI=1, and the definition with 0" in str(error)


def test_a_reference_that_is_declared_hidden_is_explained(project):
    shared(project, "lib/dep.c", DEFINES_F)
    sources = {"a.c": f'__attribute__((visibility("hidden"))) {CALLS_F}'}

    error = load_error(project, sources, libraries=["dep"], library_dirs=["lib"])

    assert "libdep.so defines it, but one side declares it hidden" in str(error)


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        pytest.param("c10_cuda", "A CUDA build on a CPU-only framework", marks=needs_cpu_build),
        ("c10", f"the linker does not see {TORCH}/libc10.so"),
    ],
)
def test_a_library_that_the_linker_cannot_find_is_explained(project, library, expected):
    assert expected in str(load_error(project, {"a.c": DEFINES_F}, libraries=[library]))


@pytest.mark.parametrize(
    "said",
    [
        "ld: cannot find -l:libc10.so: No such file or directory",
        "ld.gold: error: cannot find libc10.so",
        "ld.lld: error: unable to find library -lc10",
        "mold: fatal: library not found: c10",
    ],
)
def test_each_linkers_word_for_a_missing_library_is_understood(said):
    assert f"the linker does not see {TORCH}/libc10.so" in explain_link([], [], said)


def test_an_exception_is_short_and_leads_with_the_symbol_that_the_linker_named(project):
    code = "".join(f"int gone{n}(void);\nint use{n}(void) {{ return gone{n}(); }}\n" for n in range(20))

    lines = str(load_error(project, {"a.c": code})).splitlines()

    assert lines[2].strip() == lines[0].rpartition(" ")[2]
    assert lines[-2].startswith("And 12 more. `opkiln audit ")


def test_a_good_load_does_not_import_the_audit(project):
    project.answer()
    code = """
        import sys
        opkiln.load('answer', ['answer.c'], framework='ctypes')
        print([name for name in sys.modules if '_audit' in name])
    """
    assert project.run(code) == "[]"


def test_a_diagnosis_never_raises_and_leaves_no_file_open(project):
    # Not `f`, which a library that another test has loaded may export.
    broken = shared(project, "user.c", CALLS_F, "-Df=nowhere")
    text = project.write("text.so", "text")
    before = os.listdir("/proc/self/fd")

    assert explain_load(str(broken), f"{broken}: undefined symbol: nowhere").startswith("\nDeclared")
    assert explain_load(str(broken), "No module named 'numpy'") == ""
    assert explain_load(str(text), "file too short") == explain_load("\0", "") == ""
    assert explain_link([str(text), "gone.o"], ["/"], "relocation overflow") == ""
    assert len(os.listdir("/proc/self/fd")) <= len(before)


@pytest.mark.parametrize(
    ("code", "verdict", "evidence"),
    [
        ("struct B { virtual int f(); };\nB b;", "undefined", "first virtual function"),
        (
            "template <class T> struct V { static int n(); };\nauto *p = V<int>::n;",
            "undefined",
            "nothing instantiates",
        ),
        (
            'extern "C" int PyCFunction_FromTheFuture();\nauto *p = PyCFunction_FromTheFuture;',
            "python",
            "interpreter",
        ),
        (
            'extern "C" int omp_in_final_nowhere();\nauto *p = omp_in_final_nowhere;',
            "undefined",
            "no library",
        ),
    ],
)
def test_a_symbol_with_no_relative_gets_its_own_advice(project, code, verdict, evidence):
    found = problem(shared(project, "user.cpp", code))

    assert (found["verdict"], evidence in found["evidence"]) == (verdict, True)


def test_a_symbol_of_openmp_is_known_as_such(project):
    library = shared(project, "user.c", "int GOMP_loop_end_nowait();\nvoid *p = GOMP_loop_end_nowait;")

    # In a new process, since this one may have torch's OpenMP runtime in its global scope.
    (found,) = json.loads(project.command("audit", library, "--json").stdout)["problems"]

    assert found["verdict"] == "not-linked" and "-fopenmp" in found["remedy"]


@pytest.mark.parametrize(
    ("definition", "use", "verdict"),
    [
        ("std::string *label;", "extern std::string *label;\nauto *p = &label;", "abi"),
        ("std::string *label() { return 0; }", "std::string *label();\nauto *p = label;", "abi"),
        ("struct A { A(int, int); };\nA::A(int, int) {}", "struct A { A(int); };\nA a(1);", "signature"),
        ("struct A { int operator<(long); };\nint A::operator<(long) { return 1; }",
         "struct A { int operator<(int); };\nint n() { return A() < 1; }", "signature"),
        ("struct A { int operator>(int); };\nint A::operator>(int) { return 1; }",
         "struct A { int operator<(int); };\nint n() { return A() < 1; }", "undefined"),
    ],
)  # fmt: skip
def test_variables_results_constructors_and_operators_are_matched(project, definition, use, verdict):
    shared(project, "dep.cpp", STRING + definition)

    assert problem(shared(project, "user.cpp", STRING + use, OLD_ABI, "-ldep", ORIGIN))["verdict"] == verdict


@pytest.mark.parametrize(
    ("declaration", "verdict", "evidence"),
    [
        ("namespace c10::detail { void torchCheckFail(const char *, const char *, unsigned, const std::string &); }\n"
         "auto *p = c10::detail::torchCheckFail;", "abi", "std::__cxx11::string const&"),
        ("namespace c10 { int GetEnvironmentOfOld(); }\nauto *p = c10::GetEnvironmentOfOld;", "removed", "namespace c10"),
        pytest.param("namespace c10::cuda { int device_count(); }\nauto *p = c10::cuda::device_count;", "cuda", "no GPU libraries", marks=needs_cpu_build),
        ("namespace at { int get_num_threads(); }\nauto *p = at::get_num_threads;", "not-linked", "libtorch_cpu.so"),
        ("namespace c10 { void SetAPIUsageLogger(int); }\nauto *p = c10::SetAPIUsageLogger;", "signature", "std::function"),
    ],
)  # fmt: skip
def test_verdicts_against_the_installed_torch(project, declaration, verdict, evidence):
    library = shared(project, "user.cpp", STRING + declaration, OLD_ABI, f"-L{TORCH}", "-lc10")

    (found,) = audit(library)["problems"]

    assert not really_loads(library, LD_LIBRARY_PATH=str(TORCH))
    assert (found["verdict"], evidence in found["evidence"][0]) == (verdict, True)


def test_a_framework_counts_as_imported_in_an_audit_but_not_after_a_failed_load(project):
    code = "namespace c10 { void initLogging(); }\nauto *p = c10::initLogging;"
    library = shared(project, "user.cpp", code, f"-L{TORCH}", "-lc10")

    tied = f"{library} is tied to one version of torch by 1 symbol(s)"
    assert command(library) == (0, f"{tied}\n{library} loads here, after importing torch\n", "")
    assert really_loads(library, f"ctypes.CDLL('{TORCH}/libc10.so')")
    assert "Import torch first" in project.fail(
        "opkiln.Extension('user', framework='ctypes', library='libuser.so').load()"
    )


@needs_cpu_build
def test_a_cuda_build_on_a_cpu_only_framework_is_one_finding(project):
    shared(project, "gpu/c10_cuda.cpp", "namespace c10::cuda { int device_count() { return 0; } }")
    shared(project, "gpu/cudart.c", DEFINES_F, "-Wl,-soname,libcudart.so.99")
    code = "namespace c10::cuda { int device_count(); }\nauto *p = c10::cuda::device_count;"

    found = problem(shared(project, "user.cpp", code, f"-L{project.root}/gpu", "-lc10_cuda", "-lcudart"))

    assert found["verdict"] == "cuda"
    assert found["evidence"].endswith("missing are libc10_cuda.so, libcudart.so.99")
    assert "Install a CUDA build of torch 2." in found["remedy"]


@pytest.mark.parametrize(
    ("soname", "version", "remedy"),
    [
        ("libc.so.6", "GLIBC_2.999", "glibc belongs to the system"),
        ("libstdc++.so.6", "GLIBCXX_3.4.999", "newer libstdc++"),
    ],
)
def test_a_newer_runtime_than_the_loaded_one_names_the_file(project, soname, version, remedy):
    ctypes.CDLL(soname)
    script = project.write("versions", f"{version} {{ global: f; }};")
    future = shared(
        project, "future/future.c", DEFINES_F, "-nostdlib", f"-Wl,-soname,{soname},--version-script={script}"
    )
    shared(project, "user.c", CALLS_F, "-nostdlib", future)

    with pytest.raises(opkiln.LoadError) as caught:
        project.extension("user", library="libuser.so").load()
    found = problem(project.root / "libuser.so")

    assert version in str(caught.value) or version.partition("_")[2] in str(caught.value)
    assert (found["verdict"], found["name"]) == ("version", version)
    assert found["holder"].encode() in Path("/proc/self/maps").read_bytes()
    assert f"{found['holder']} is loaded\nits newest version is {version[:-3]}" in found["evidence"]
    assert found["evidence"].endswith("needed for f")
    assert remedy in found["remedy"]


def test_symbol_versions_are_matched_as_the_dynamic_linker_does(project):
    def provide(script):
        shared(project, "dep.c", DEFINES_F, f"-Wl,--version-script={project.write('versions', script)}")

    provide("V_1 { }; V_2 { global: f; };")
    user = shared(project, "user.c", CALLS_F, "-ldep", ORIGIN)
    assert_fine(user)

    provide("V_1 { global: f; }; V_2 { };")
    assert problem(user)["evidence"].endswith("libdep.so has it, but not as V_2")

    provide("V_1 { }; V_2 { };")
    assert_fine(user)


def test_a_missing_library_says_where_it_was_looked_for(project):
    gone = shared(project, "gone/dep.c", DEFINES_F)
    shared(
        project, "user.c", CALLS_F, f"-L{gone.parent}", "-ldep", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/libs"
    )
    gone.unlink()

    text = project.fail(
        "opkiln.Extension('user', framework='ctypes', library='libuser.so').load()", LD_LIBRARY_PATH="/first"
    )

    assert (
        f"libdep.so\n    looked in /first (LD_LIBRARY_PATH), {project.root}/libs (RUNPATH), /etc/ld.so.cache, "
        in text
    )
    assert "defined nowhere" not in text


def test_only_an_rpath_serves_the_needs_of_a_dependency(project):
    shared(project, "libs/deep.c", DEFINES_F)
    shared(project, "libs/middle.c", CALLS_F, "-ldeep")
    flags = (f"-L{project.root}/libs", "-lmiddle", "-Wl,-rpath,${ORIGIN}/libs")

    assert_fine(shared(project, "user.c", "", *flags, "-Wl,--disable-new-dtags"))
    found = problem(shared(project, "user.c", "", *flags, "-Wl,--enable-new-dtags"))

    assert (found["name"], Path(found["user"]).name) == ("libdeep.so", "libmiddle.so")
    assert "$ORIGIN" in found["remedy"]


@pytest.mark.parametrize(("tags", "loads"), [("--disable-new-dtags", True), ("--enable-new-dtags", False)])
def test_the_library_path_comes_after_an_rpath_and_before_a_runpath(project, tags, loads):
    shared(project, "dep.c", DEFINES_F)
    other = str(shared(project, "other/dep.c", "").parent)
    user = shared(project, "user.c", CALLS_F, "-ldep", ORIGIN, f"-Wl,{tags}")

    assert really_loads(user, LD_LIBRARY_PATH=other) is loads
    assert project.command("audit", user, LD_LIBRARY_PATH=other).returncode == (not loads)


def test_a_library_path_set_too_late_is_named(project, monkeypatch):
    folder = shared(project, "late/dep.c", DEFINES_F).parent
    user = shared(project, "user.c", CALLS_F, f"-L{folder}", "-ldep")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))

    assert "before Python starts" in audit(user)["problems"][0]["remedy"]


def test_a_loaded_library_wins_over_the_run_path(project):
    soname = "-Wl,-soname,libaudit_rival.so"
    shared(project, "audit_rival.c", DEFINES_F, soname)
    rival = shared(project, "other/audit_rival.c", "", soname)
    user = shared(project, "user.c", CALLS_F, "-laudit_rival", ORIGIN)
    assert_fine(user)

    text = project.run(
        f"""
        import ctypes
        from opkiln._audit import explain_load
        ctypes.CDLL("{rival}")
        try:
            ctypes.CDLL("{user}")
        except OSError as error:
            print(explain_load("{user}", str(error)))
        """
    )

    assert f"{rival} is in use, and lacks it\n    {project.root}/libaudit_rival.so exports it" in text


def test_a_library_loaded_globally_offers_its_symbols(project):
    user = shared(project, "user.c", "int audit_offered(void);\nvoid *p = audit_offered;")
    offer = shared(project, "other/offer.c", "int audit_offered(void) { return 1; }")
    assert problem(user)["verdict"] == "undefined"

    assert project.command("audit", user, LD_PRELOAD=offer).returncode == 0
    ctypes.CDLL(offer, os.RTLD_GLOBAL)
    assert audit(user)["loads"]


@pytest.mark.parametrize(
    ("code", "flags"),
    [
        (f"__attribute__((weak)) {CALLS_F}", []),
        (DEFINES_F, ["-Wl,-u,never_used"]),
        (python_module("user", 1), [f"-I{sysconfig.get_path('include')}"]),
        ("double cos(double);\nvoid *p = cos;", ["-lm", "-Wl,--hash-style=sysv"]),
    ],
    ids=["weak", "unused", "python", "sysv"],
)
def test_what_the_dynamic_linker_accepts_raises_no_alarm(project, code, flags):
    assert_fine(shared(project, "user.c", code, *flags))


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_libraries_without_a_section_table_are_read(project, style):
    def without_sections(library):
        data = bytearray(library.read_bytes())
        data[40:48], data[60:64] = bytes(8), bytes(4)
        library.write_bytes(data)
        return library

    dep = shared(project, "dep.c", DEFINES_F, f"-Wl,--hash-style={style}")
    good = without_sections(shared(project, "good.c", CALLS_F, "-ldep", ORIGIN))
    bad = without_sections(
        shared(project, "bad.c", f"{CALLS_F}\nint g(void);\nvoid *p = g;", "-ldep", ORIGIN)
    )
    without_sections(dep)

    assert_fine(good)
    assert problem(bad)["name"] == "g"


def test_a_module_for_another_python_is_named(project):
    (found,) = audit(shared(project, "m.c", DEFINES_F, name="m.cpython-38-x86_64-linux-gnu.so"))["problems"]

    assert (found["verdict"], found["name"]) == ("python", "cpython-38-x86_64-linux-gnu")


def test_no_code_of_the_file_is_run(project):
    mark = project.root / "ran"
    code = f'int creat(const char *, int);\n__attribute__((constructor)) void f(void) {{ creat("{mark}", 0600); }}'
    library = shared(project, "user.c", code)

    assert audit(library)["loads"]
    assert audit(wheel(project, {"p/libuser.so": library}))["loads"]
    assert not mark.exists()
    assert really_loads(library)
    assert mark.exists()


def test_a_second_openmp_runtime_is_a_warning(project):
    code = "int omp_get_num_threads(void);\nvoid *p = omp_get_num_threads;"
    flags = ("-fopenmp", f"-L{TORCH}", "-lc10")

    same = audit(shared(project, "same.c", code, *flags))
    report = audit(shared(project, "second.c", code, *flags, compiler=clang("clang")))

    (warning,) = [each for each in report["warnings"] if each["verdict"] == "second-runtime"]
    assert (same["warnings"], report["loads"]) == ([], True)
    assert "libomp" in warning["holder"]
    assert "libgomp" in warning["evidence"][1]


@pytest.mark.parametrize("linked", ["statically", "dynamically"])
def test_a_second_cuda_runtime_is_a_warning(project, linked):
    runtime = "int cudaGetLastError(void) { return 0; }\nvoid __cudaRegisterFatBinary(void) {}"
    shared(project, "cudart-first.c", runtime)
    shared(project, "cudart-second.c", runtime)
    assert_fine(shared(project, "user.c", "", "-lcudart-first", ORIGIN))
    code, flag = (runtime, "-fvisibility=hidden") if linked == "statically" else ("", "-lcudart-second")

    (warning,) = audit(shared(project, "user.c", code, "-lcudart-first", flag, ORIGIN))["warnings"]

    assert warning["summary"] == "a second CUDA runtime"
    assert "libcudart-first.so is another" in warning["evidence"][1]


def test_run_paths_that_will_not_last_are_warnings(project):
    tree = project.write("out/CMakeCache.txt", "").parent
    entries = [
        "/home/ci/build/lib",
        f"{tree}/lib",
        "/home/ci/libs",
        "lib",
        "$ORIGIN/../build",
        "/usr/local/cuda-9/lib",
    ]

    report = audit(shared(project, "user.c", DEFINES_F, f"-Wl,-rpath,{':'.join(entries)}"))

    assert report["loads"]
    assert [(each["name"], each["summary"].removeprefix("a run path ")) for each in report["warnings"]] == [
        (entries[0], "into a build folder"),
        (entries[1], "into a build folder"),
        (entries[2], "into a folder that this machine lacks"),
        (entries[3], "from the working directory"),
    ]


def wheel(project, members, tag="py3-none-any", compression=zipfile.ZIP_DEFLATED):
    path = project.folder / f"p-1-{tag}.whl"
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, bytes) else content.read_bytes())
    return path


def test_a_wheel_is_audited_as_if_installed(project):
    dep = shared(project, "dep.c", DEFINES_F)
    reaches_out = "-Wl,-rpath,$ORIGIN/../p.libs:$ORIGIN/../torch/lib"
    members = {
        "p-1.data/platlib/p.libs/libdep.so": dep,
        "p/good.so": shared(project, "good.c", CALLS_F, "-ldep", f"-L{TORCH}", "-lc10", reaches_out),
        "p/script.so": b"INPUT(libdep.so)",
        "p/foreign.so": for_another_machine(dep),
    }
    report = audit(wheel(project, members))
    assert (report["libraries"], report["problems"], report["warnings"]) == (
        ["p.libs/libdep.so", "p/good.so"],
        [],
        [],
    )

    members["p/bad.so"] = shared(project, "bad.cpp", "int f();\nauto *p = f;", "-ldep")
    report = audit(wheel(project, members))

    assert [(f["verdict"], f["user"], f["holder"]) for f in report["problems"] + report["warnings"]] == [
        ("linkage", "p/bad.so", "p.libs/libdep.so"),
        ("not-found", "p/bad.so", "p.libs/libdep.so"),
    ]


def for_another_machine(library):
    data = bytearray(library.read_bytes())
    data[18:20] = struct.pack("<H", 243)
    return bytes(data)


def oversized(project, library):
    path = wheel(project, {"a.so": library, "b.so": library})
    data = bytearray(path.read_bytes())
    for entry in (data.index(b"PK\1\2"), data.rindex(b"PK\1\2")):
        data[entry + 24 : entry + 28] = struct.pack("<I", 3 * 2**30)
    return bytes(data)


BAD_INPUT = {
    "short.so": (lambda project, library: library.read_bytes()[:40], "is truncated"),
    "half.so": (lambda project, library: library.read_bytes()[:5000], "is truncated"),
    "empty.so": (lambda project, library: b"", "is not an ELF file"),
    "text.so": (lambda project, library: b"version https://git-lfs", "is not an ELF file"),
    "narrow.so": (lambda project, library: b"\x7fELF\1\1" + bytes(100), "64-bit"),
    "foreign.so": (lambda project, library: for_another_machine(library), "is built for riscv64"),
    "program.so": (lambda project, library: Path(program("ls")).read_bytes(), "is a program"),
    "half.whl": (
        lambda project, library: wheel(project, {"a.so": library}).read_bytes()[:500],
        "is truncated",
    ),
    "member.whl": (
        lambda project, library: wheel(project, {"a.so": library.read_bytes()[:5000]}).read_bytes(),
        "a.so in",
    ),
    "foreign.whl": (
        lambda project, library: wheel(project, {"a.so": for_another_machine(library)}).read_bytes(),
        "is built for riscv64",
    ),
    "escape.whl": (
        lambda project, library: wheel(project, {"../a.so": library}).read_bytes(),
        "outside its folder",
    ),
    **{
        f"{name}.whl": (
            lambda project, library, members=members: wheel(
                project, {"b.so": library} | members
            ).read_bytes(),
            expected,
        )
        for name, members, expected in [
            ("empty", {"a.so": b""}, "is empty"),
            ("pointer", {"a.so.1": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
            ("link", {"a.so": b"b.so"}, "is not a library"),
            ("module", {f"a{EXTENSION_SUFFIXES[0]}": b"MZ"}, "is not an ELF file"),
            ("newline", {"a\n.so": b""}, "unprintable name"),
            ("nested", {"b.so/c.so": b""}, "cannot unpack"),
        ]
    },
    **{
        f"{suffix}.whl": (
            lambda project, library, suffix=suffix: wheel(project, {f"a.{suffix}": b"MZ"}).read_bytes(),
            f"a.{suffix} in",
        )
        for suffix in ("pyd", "dll", "dylib")
    },
    "big.whl": (oversized, "unpacks to 6.0 GiB, past the limit of 4 GiB"),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(project, monkeypatch, name):
    make, expected = BAD_INPUT[name]
    path, scratch = project.root / name, project.folder / "scratch"
    path.write_bytes(make(project, shared(project, "dep.c", DEFINES_F)))
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))

    status, output, errors = command(path)

    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert expected in errors
    assert list(scratch.iterdir()) == []


def test_what_is_no_file_or_too_large_a_file_gets_one_line(project):
    os.mkfifo(project.root / "pipe.so")
    with open(project.root / "huge.whl", "wb") as file:
        file.truncate(5 * 2**30)
    expected = {
        "pipe.so": "is not a file",
        ".": "is not a file",
        "gone.whl": "cannot read",
        "huge.whl": "is 5.0 GiB",
    }

    for name, text in expected.items():
        status, _, errors = command(project.root / name)
        assert (status, text in errors, errors.count("\n")) == (1, True, 1)


def test_a_damaged_library_gets_a_report_or_one_line(project):
    library = shared(
        project, "user.cpp", 'int f(int);\nextern "C" int puts(...);\nint f(long) { return f(puts()); }', "-s"
    )
    whole, chance = library.read_bytes(), random.Random(0)
    damaged = shutil.copy(library, project.root / "damaged.so")
    # The tables are at the two ends.
    places = [*range(16, 1400), *range(len(whole) - 2400, len(whole))]

    for _ in range(120):
        data = bytearray(whole)
        for place in chance.sample(places, 25):
            data[place] = chance.randrange(256)
        damaged.write_bytes(data)
        status, output, errors = command(damaged)
        assert (status, errors.count("\n")) == (1, 1) or " here" in output.splitlines()[-1]


def test_a_wheels_tags_must_admit_this_python_and_machine(project):
    own, machine = f"cp3{sys.version_info.minor}", os.uname().machine
    expected = {
        f"{own}-{own}-linux_{machine}": [],
        f"cp38-abi3-manylinux2014_{machine}.manylinux_2_99_{machine}": [],
        "py2.py3-none-any": [],
        "py2-none-any": ["python"],
        f"cp38-cp38-linux_{machine}": ["python"],
        f"cp399-abi3-linux_{machine}": ["python"],
        f"pp311-pypy311_pp73-linux_{machine}": ["python"],
        f"{own}-{own}-win_amd64": ["platform"],
        f"py3-none-macosx_11_0_{machine}": ["platform"],
        f"py3-none-musllinux_1_2_{machine}": ["platform"],
        f"py3-none-manylinux_2_99_{machine}": ["platform"],
        "py3-none-manylinux_2_17_s390x": ["platform"],
        "renamed": ["platform"],
    }
    members = {"p-1.dist-info/WHEEL": b"Wheel-Version: 1.0\nTag: py3-none-win32\n"}

    found = {
        tag: [each["verdict"] for each in audit(wheel(project, members, tag))["problems"]] for tag in expected
    }

    assert found == expected


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_damaged_archive_gets_a_report_or_one_line(project, compression):
    members = {"p/a.py": b"print(1)\n" * 50, "p/a.so": shared(project, "dep.c", DEFINES_F)}
    path, chance = wheel(project, members, compression=compression), random.Random(0)
    whole = path.read_bytes()

    for place in [55, 200, *chance.sample(range(-130, 40), 25)]:
        data = bytearray(whole)
        data[place] ^= 0xFF
        path.write_bytes(data)
        status, output, errors = command(path)
        assert (status, errors.count("\n")) == (1, 1) or (place not in (55, 200) and "loads here" in output)
