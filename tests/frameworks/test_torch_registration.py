"""Dispatcher operators: lazy, traceable, and never an abort."""

import shutil
import subprocess

import pytest

from tests.support import REPOSITORY

FRAGMENT = """
    #include <torch/library.h>
    TORCH_LIBRARY_FRAGMENT(shared_space, m) {{ m.def("{name}", [](int64_t x) {{ return x + {offset}; }}); }}
"""
TRY = """
    import torch
    def attempt(action):
        try:
            print(action())
        except opkiln.LoadError as error:
            print(str(error).replace("\\n", " "))
"""


@pytest.fixture(scope="module")
def project(shared_project):
    shutil.copytree(REPOSITORY / "examples/torch", shared_project.root, dirs_exist_ok=True)
    return shared_project


@pytest.fixture(scope="module")
def foreign(project):
    """The example's library as another build system would leave it, with and without its local symbols."""
    built = project.extension("cubes", ["cube.cpp"], framework="torch").build()
    shutil.copy(built, project.root / "full.so")
    subprocess.run(["strip", "-s", built, "-o", project.root / "stripped.so"], check=True)


def test_the_example_runs_with_its_first_use_inside_a_compiled_function(project):
    assert project.command("run", "cubes.py").stdout.strip() == "[1.0, 8.0] [3.0, 12.0]"


def test_opcheck_gradcheck_compile_and_export(project):
    printed = project.run(
        """
        import importlib, torch, cubes
        graphs = []
        def count(graph, inputs):
            graphs.append(graph)
            return graph
        compiled = torch.compile(cubes.cube, fullgraph=True, dynamic=True, backend=count)
        print([compiled(torch.full([size], 2.0)).sum().item() for size in (2, 3, 4)], len(graphs))
        x = torch.rand(3, dtype=torch.double, requires_grad=True)
        print(set(torch.library.opcheck(cubes.ext.ops.cube, (x,)).values()), torch.autograd.gradcheck(cubes.cube, x))
        print(importlib.reload(cubes).ext.ops.cube is torch.ops.cubes.cube)

        class Model(torch.nn.Module):
            def forward(self, x):
                return cubes.cube(x) + 1
        torch.export.save(torch.export.export(Model(), (torch.ones(2),)), "model.pt2")
        """
    )
    assert printed.splitlines() == ["[16.0, 24.0, 32.0] 1", "{'SUCCESS'} True", "True"]

    run_saved = """
        import torch, cubes
        cubes.ext.load()
        print(torch.export.load("model.pt2").module()(torch.tensor([2.0, 3.0])).tolist())
    """
    assert project.run(run_saved) == "[9.0, 28.0]"


def test_a_taken_namespace_is_an_error_that_names_both(project, foreign):
    printed = project.run(
        TRY
        + """
    import cubes
    mine = torch.library.Library("cubes", "DEF")
    attempt(cubes.ext.load)
    mine._destroy()
    attempt(cubes.ext.load)
    for name in ("full", "stripped"):
        with open(f"{name}.so", "rb") as file, open(f"other_{name}.so", "wb") as other:
            other.write(file.read() + b"another build")
        attempt(opkiln.Extension("rival", library=f"other_{name}.so", framework="torch").load)
    attempt(opkiln.Extension("cubes", library="other_full.so", framework="torch").load)
    print(cubes.cube(torch.tensor(2)).item())
    attempt(opkiln.Extension("mislabelled", library="other_full.so", framework="ctypes").load)
    """
    ).splitlines()

    assert "'cubes': it registers the namespace 'cubes', which the code at <string>" in printed[0]
    assert printed[1] == "<operators of 'cubes': cube>"
    for line in printed[2:4]:
        assert (
            f"'rival': it registers the namespace 'cubes', which extension 'cubes' of {project.root}" in line
        )
    assert "its earlier build has registered" in printed[4] and "Restart the process" in printed[4]
    assert printed[5] == "8"
    assert "would abort the process" in printed[6] and "declare that framework" in printed[6]


def test_load_and_specialize_work_inside_a_compiled_function(project):
    printed = project.run(
        """
        import torch, cubes
        def both(x):
            return cubes.ext.load().cube(x), cubes.ext.specialize("d", defines={"HEAD": 1}).name
        print(torch.compile(both, fullgraph=True, backend="eager")(torch.tensor(2)))
        """
    )

    assert printed == "(tensor(8), 'cubes_d')"


@pytest.mark.parametrize(("name", "loaded_before"), [("full", True), ("stripped", True), ("stripped", False)])
def test_a_library_from_elsewhere_is_loaded_or_adopted_and_hooked(project, foreign, name, loaded_before):
    printed = project.run(
        f"""
        import torch
        if {loaded_before}:
            torch.ops.load_library("{name}.so")
        ext = opkiln.Extension("elsewhere", library="{name}.so", framework="torch")
        ext.on_load(lambda ops: print(dir(ops)))
        print(ext.status().origin, ext.ops.cube(torch.tensor(3)).item())
        """,
        OPKILN_CACHE_DIR=project.folder / "empty",
    )

    assert printed.splitlines() == ["['cube']", "prebuilt 27"]


def test_fragments_share_a_namespace_but_not_an_operator(project):
    project.write("one.cpp", FRAGMENT.format(name="one", offset=1))
    project.write("two.cpp", FRAGMENT.format(name="two", offset=2))
    code = (
        TRY
        + """
    def load(name):
        return opkiln.load(name, [f"{name}.cpp"], framework="torch", cflags=["-O0"])
    mine = torch.library.Library("shared_space", "FRAGMENT")
    mine.define("two(int x) -> int")
    attempt(lambda: load("one"))
    attempt(lambda: load("two"))
    mine._destroy()
    attempt(lambda: (load("two"), load("two").two(1), load("one").one(1)))
    """
    )

    # The first time the clash is found by a trial load; the second time from what the first one learnt.
    for _ in range(2):
        printed = project.run(code).splitlines()
        assert printed[0] == "<operators of 'one': one>"
        assert "it registers the operator 'shared_space::two'" in printed[1]
        assert printed[2] == "(<operators of 'two': two>, 3, 2)"


def test_a_mistake_in_a_schema_is_an_error_and_no_abort(project):
    project.write(
        "typo.cpp", '#include <torch/library.h>\nTORCH_LIBRARY(typo, m) { m.def("f(Tensor x -> Tensor"); }'
    )
    load = 'attempt(lambda: opkiln.load("typo", ["typo.cpp"], framework="torch", cflags=["-O0"]))'

    printed = project.run(
        f"{TRY}\n    {load}\n    import signal\n    signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n    {load}"
    )

    assert ["would abort the process" in line and "f(Tensor x" in line for line in printed.splitlines()] == [
        True,
        True,
    ]


def test_the_trial_load_needs_no_fork_and_lets_constructors_use_threads(project):
    project.write(
        "busy.cpp",
        """
        #include <torch/csrc/stable/library.h>
        #include <cstdio>
        static int ran = torch_parallel_for(0, 1000, 1, [](int64_t, int64_t, void *) {}, nullptr) + !puts("ran");
        STABLE_TORCH_LIBRARY(busy, m) { m.def("f(int x) -> int"); }
        """,
    )

    printed = project.run(
        """
        import ctypes, threading, torch
        torch.ones(10**6).sum()  # starts torch's threads, which a forked copy would wait for
        forks = []
        note = ctypes.CFUNCTYPE(None)(lambda: forks.append(1))
        getattr(ctypes.CDLL(None), "__register_atfork")(note, None, None, None)
        def spin():
            while True: sum(range(1000))
        threading.Thread(target=spin, daemon=True).start()
        print(dir(opkiln.load("busy", ["busy.cpp"], framework="torch", cflags=["-O0"])), forks, flush=True)
        """
    )

    assert sorted(printed.splitlines()) == ["['f'] []", "ran"]


def test_a_kernel_that_contradicts_a_schema_from_python_is_an_error_and_no_abort(project):
    project.write(
        "kernel.cpp",
        """
        #include <torch/library.h>
        TORCH_LIBRARY_IMPL(declared, CompositeImplicitAutograd, m) { m.impl("f", [](int64_t x) { return x + 1; }); }
        """,
    )
    code = (
        TRY
        + """
    torch.library.define("declared::f", "SCHEMA")
    attempt(lambda: opkiln.load("kernel", ["kernel.cpp"], framework="torch", cflags=["-O0"]) and torch.ops.declared.f(1))
    """
    )

    assert "would abort the process" in project.run(code.replace("SCHEMA", "(str x) -> str"))
    assert project.run(code.replace("SCHEMA", "(int x) -> int")) == "2"
