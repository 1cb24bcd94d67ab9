"""An edited TORCH_LIBRARY extension loads in the process that has its earlier build."""

import pytest

SOURCE = """
    #include <ATen/core/Tensor.h>
    #include <torch/library.h>
    #include "edit.h"
    TORCH_LIBRARY(edited, m) { m.def(SCHEMA); MORE; }
    TORCH_LIBRARY_IMPL(edited, CPU, m) { m.impl("scale", [](PARAMETERS) { return x.mul(FACTOR); }); }
"""
START = """
    import pathlib, torch
    ext = opkiln.Extension("edited", ["a.cpp"], framework="torch", cflags=["-O0"])
    def edit(factor, schema="scale(Tensor x) -> Tensor", parameters="const at::Tensor &x", more=""):
        macros = {"FACTOR": factor, "SCHEMA": f'"{schema}"', "PARAMETERS": parameters, "MORE": more}
        pathlib.Path("edit.h").write_text("".join(f"#define {name} {text}\\n" for name, text in macros.items()))
        return ext.load()
    def attempt(action):
        try:
            print(action())
        except RuntimeError as error:
            print(str(error).replace("\\n", " "))
    x = torch.ones(1, requires_grad=True)
"""
BY = '"by", "scale(Tensor x, int by) -> Tensor", "const at::Tensor &x, int64_t by"'


@pytest.fixture(scope="module")
def project(shared_project):
    shared_project.write("a.cpp", SOURCE)
    return shared_project


def test_hooks_references_graphs_and_compiled_functions_follow_an_edit(project):
    printed = project.run(
        START
        + f"""
    @ext.on_load
    def register(ops):
        torch.library.register_fake("edited::scale")(lambda x, *more: torch.empty_like(x))
        torch.library.register_autograd(
            "edited::scale", lambda ctx, grad: (ops.scale(grad, *ctx.more), *[None] * len(ctx.more)),
            setup_context=lambda ctx, inputs, output: setattr(ctx, "more", inputs[1:]),
        )
    held = edit(2).scale
    overload, pending = held.default, held(x)
    compiled = torch.compile(lambda x: ext.ops.scale(x) + 1, fullgraph=True, backend="aot_eager")
    scripted = torch.jit.CompilationUnit("def f(x):\\n  return torch.ops.edited.scale(x)\\n").f
    def results():
        print([f(x).item() for f in (ext.ops.scale, held, overload, compiled, scripted)], torch.autograd.grad(compiled(x), x))
    results()
    print(dir(edit(3, more='m.def("added", [](int64_t n) {{ return n + 1; }})')), torch.ops.edited.added(1))
    added = ext.ops.added
    results()
    print(torch.autograd.grad(pending, x))
    print(dir(edit(2)), hasattr(torch.ops.edited, "added"))
    results()
    attempt(lambda: added(1))
    print(torch.autograd.grad(edit({BY}).scale(x, 5), x))
    attempt(lambda: overload(x))
    print(edit(2).scale(x).item())
    """
    ).splitlines()

    first = "[2.0, 2.0, 2.0, 3.0, 2.0] (tensor([2.]),)"
    assert printed[:4] == [
        first,
        "['added', 'scale'] 2",
        "[3.0, 3.0, 3.0, 4.0, 3.0] (tensor([3.]),)",
        "(tensor([3.]),)",
    ]
    assert printed[4:6] == ["['scale'] False", first]
    assert "another build has removed this edited::added" in printed[6]
    assert printed[7] == "(tensor([5.]),)" and "Look it up again" in printed[8] and printed[9] == "2.0"


def test_a_build_that_cannot_load_leaves_the_earlier_one_in_place(project):
    printed = project.run(
        START
        + f"""
    edit(2)
    torch.library.register_fake("edited::scale")(lambda x: torch.empty_like(x))
    attempt(lambda: edit(3, "scale(Tensor x -> Tensor"))
    attempt(lambda: edit(3, more="void lacking(); lacking()"))
    attempt(lambda: edit({BY}))
    print(ext.ops.scale(x).item(), edit(3).scale(x).item(), ext.ops.scale(torch.ones(1, device="meta")).device)
    """
    ).splitlines()

    assert "would abort the process" in printed[0] and "lacking()" in printed[1]
    assert "signature of edited::scale has changed" in printed[2] and "outside a hook" in printed[2]
    assert printed[3] == "2.0 3.0 meta"


def test_where_it_is_not_possible_nothing_is_compiled(project):
    code = START.replace('cflags=["-O0"]', 'cflags=["-O0"], ldflags=["-s"]')

    printed = project.run(f"{code}\n    edit(2)\n    attempt(lambda: edit('no such name'))")

    assert "cannot take that back, since it is stripped" in printed and "no such name" not in printed


def test_a_library_of_the_stable_interface_reloads(project):
    printed = project.run(
        """
        import torch
        code = '''#include <torch/csrc/stable/library.h>
            STABLE_TORCH_LIBRARY(steady, m) { m.def("f(int x) -> int"); }
            STABLE_TORCH_LIBRARY_IMPL(steady, CompositeExplicitAutograd, m) {
              m.impl("f", [](StableIValue *stack, uint64_t, uint64_t) { *stack += %d; });
            }'''
        print([opkiln.load_inline("steady", code % by, framework="torch").f(1) for by in (1, 2, 1)])
        """
    )

    assert printed == "[2, 3, 2]"
