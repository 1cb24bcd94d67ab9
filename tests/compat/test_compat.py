"""`opkiln.compat.torch` and `opkiln run`."""

import inspect
import os
import pickle
import re
import subprocess

import pytest

import opkiln
from opkiln.compat import torch as compat
from tests.support import program, python_module, write

C_AS_CXX = python_module("plain", "VALUE + OTHER + sizeof('a') + sizeof(TEXT)").replace(
    "#include", '#include "v.h"\n#include'
)


@pytest.mark.parametrize("name", ["load", "load_inline", "_jit_compile"])
def test_signatures_are_torchs(name):
    from torch.utils import cpp_extension

    def shape(function):
        return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]

    theirs = shape(getattr(cpp_extension, name))
    assert shape(getattr(compat, name))[: len(theirs)] == theirs  # then what later versions have added
    assert compat.include_paths is cpp_extension.include_paths


def test_paths_flags_and_the_build_directory_are_read_as_torch_reads_them(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)
    project.write("src/a.c", C_AS_CXX + "#ifdef __OPTIMIZE__\n#error torch sets no level\n#endif\n")
    project.write("include/v.h", "#define VALUE 100")

    module = compat.load(
        "plain",
        "src/a.c",
        extra_cflags=["-DOTHER=20 -Wall", "", """-DTEXT='"a b"'"""],
        extra_include_paths=["include"],
        build_directory="out",
        verbose=True,
    )

    assert module.answer() == 125
    assert module.__name__ == "plain"
    assert pickle.loads(pickle.dumps(module.answer)) is module.answer
    assert os.listdir("out") == ["plain.so"]
    printed = capsys.readouterr()
    assert printed.out == "" and " -c " in printed.err


def test_a_library_gives_its_path_and_a_program_runs(project):
    import torch

    library = project.write("a.cpp", 'extern "C" int f() { return 1; }')
    main = project.write(
        "main.cpp",
        """
        #if defined TORCH_EXTENSION_NAME || defined TORCH_API_INCLUDE_EXTENSION_H
        #error torch defines neither for a program
        #endif
        #include <c10/util/thread_name.h>
        int main() { c10::setThreadName("x"); return 3; }
        """,
    )

    path = compat.load("my-library", [library], is_python_module=False)
    built = compat.load("program", [main], is_python_module=False, is_standalone=True)

    assert isinstance(path, str) and path.endswith("/my-library.so") and path in torch.ops.loaded_libraries
    assert subprocess.run([built]).returncode == 3
    with pytest.raises(ValueError, match="mutually exclusive"):
        compat.load("program", [main], is_standalone=True)


def test_a_failed_load_is_also_an_import_error(project):
    for code, message in (("int f();\nint g() { return f(); }", "f"), ("", "is_python_module=False")):
        with pytest.raises(ImportError, match=message) as caught:
            compat.load_inline("broken", code, no_implicit_headers=True)
        assert isinstance(caught.value, opkiln.LoadError)


def test_a_probe_for_a_name_that_torch_lacks_does_not_import_it(project):
    code = """
        import sys, opkiln.compat.torch as compat
        print([hasattr(compat, name) for name in ("__wrapped__", "_ipython_display_", "pytestmark")], "torch" in sys.modules)
    """

    assert project.run(code) == "[False, False, False] False"


@pytest.mark.parametrize(("use_ninja", "language"), [(True, "c++"), (False, "c")])
def test_build_ext_takes_c_and_debug_as_torch_does(project, monkeypatch, use_ninja, language):
    import setuptools

    program("ninja")
    monkeypatch.chdir(project.root)
    project.write("a.c", "")
    project.before_each_compile('echo "$*" > command')
    command = compat.BuildExtension.with_options(use_ninja=use_ninja)(
        setuptools.Distribution({"ext_modules": [setuptools.Extension("a", ["a.c"])]})
    )
    command.debug = True
    command.ensure_finalized()

    command.run()

    assert f" -g -x {language} -c " in (project.root / "command").read_text()


def test_sycl_is_refused_by_name():
    with pytest.raises(opkiln.UnavailableError, match="SYCL"):
        compat.load("op", ["a.sycl"])


def test_run_patches_a_program_and_its_children_and_a_warm_load_stays_light(project):
    project.write("a.cpp", python_module("child", 6))
    project.write(
        "child.py",
        """
        from torch.utils.cpp_extension import is_ninja_available, load, verify_ninja_availability
        verify_ninja_availability()
        print(load("child", ["a.cpp"]).answer(), load.__module__, is_ninja_available())
        """,
    )
    project.write(
        "main.py",
        """
        import subprocess, sys
        print(sys.argv[1:], __name__, "torch" in sys.modules, sys.modules["sitecustomize"].MINE, flush=True)
        subprocess.run([sys.executable, "child.py"], check=True)
        sys.exit(7)
        """,
    )
    site = write(project.folder / "site/sitecustomize.py", "MINE = 'kept'").parent

    done = project.command("run", "main.py", "--help", "-m", PYTHONPATH=site)

    assert done.returncode == 7, done.stderr
    assert done.stdout.splitlines() == ["['--help', '-m'] __main__ False kept", "6 opkiln.compat.torch True"]
    warm = """
        import sys, opkiln.compat.torch
        print(opkiln.compat.torch.load("child", ["a.cpp"]).answer(), {"setuptools", "torch.utils.cpp_extension"} & set(sys.modules))
    """
    assert project.run(warm) == "6 set()"
    assert project.compiled() == ["a.cpp"]


def test_run_takes_a_module_and_names_a_missing_script(project):
    assert project.command("run", "-m", "calendar", "2026", "12").stdout.split()[:2] == ["December", "2026"]

    done = project.command("run", "absent.py")
    assert done.returncode == 1 and "absent.py is neither a file nor a command" in done.stderr
    assert project.command("run").returncode == 2


SETUP = """
    import ctypes, os, setuptools
    from setuptools.command.build_ext import build_ext
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    class Mine(build_ext):
        def build_extension(self, ext):
            ext.define_macros.append(("V", "7"))
            super().build_extension(ext)

    class SecondBase(BuildExtension, Mine):
        pass

    class Direct(BuildExtension):
        def build_extension(self, ext):
            build_ext.build_extension(self, ext)

    class Curious(BuildExtension):
        def build_extension(self, ext):
            self._settings = {"mine": 1}
            self.compiler.add_link_object(os.path.abspath("more.o"))
            super().build_extension(ext)
            os.listdir(self.build_temp)

    for name, command, options in (
        ("second", SecondBase, {}),
        ("direct", Direct, {"extra_compile_args": {"cxx": ["-DV=__cplusplus / 100"]}}),
        ("curious", Curious, {"define_macros": [("V", "more()")]}),
        ("contested", BuildExtension, {"define_macros": [("V", "W + FROM"), ("W", "1")], "include_dirs": [os.path.abspath("a")]}),
    ):
        commands = {"build_ext": command.with_options(no_python_abi_suffix=True)}
        extension = CppExtension(name, ["a.cpp"], **options)
        setuptools.setup(name=name, ext_modules=[extension], cmdclass=commands, script_args=["-q", "build_ext", "-i"])
        print("result", ctypes.CDLL(f"./{name}.so").f())
"""


def test_a_setup_script_with_its_own_ways_gets_what_torch_gives_it(project):
    program("ninja")
    project.write("a.cpp", '#include <from.h>\nextern "C" int more();\nextern "C" int f() { return V; }')
    project.write("a/from.h", "#define FROM 10")
    project.write("b/from.h", "#define FROM 20")
    project.write("more.c", "int more(void) { return 5; }")
    subprocess.run(["cc", "-fPIC", "-c", "more.c"], cwd=project.root, check=True)
    project.write("setup.py", SETUP)

    done = project.command("run", "setup.py", CFLAGS="-DW=9", CPPFLAGS=f"-I{project.root}/b")

    assert done.returncode == 0, done.stderr
    assert re.findall(r"result (\d+)", done.stdout) == ["7", "2020", "5", "21"]
    assert re.findall(r"(\w+) is left to torch", done.stderr) == ["second", "direct"]


def test_flags_that_need_a_shell_go_to_torch(project):
    program("ninja")
    project.write("a.cpp", 'extern "C" int f() { return V; }')
    code = """
        import ctypes, opkiln.compat.torch as compat
        print(ctypes.CDLL(compat.load("shelled", ["a.cpp"], ["`echo -DV=3`"], is_python_module=False)).f())
    """

    assert project.run(code, TORCH_EXTENSIONS_DIR=project.folder / "torch") == "3"
