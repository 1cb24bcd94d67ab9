"""Each kind of parameter under torch's tracing, and edits to an operator that torch knows."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import opkiln
from tests.portable.portable_kinds import ext, ops
from tests.portable.test_calls import raises
from tests.support import REPOSITORY

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def loaded(shared_project):
    return ext.load()


def everything(x, w):
    changed = [x.detach() + 1, x.detach()[1:] * 2]
    ops.axpy_all([x.detach(), x.detach()[1:]], changed, w, 0.5)
    cache = torch.zeros(x.shape[0], 2, x.shape[1])
    ops.add_views(x.detach(), cache[:, 0], cache[:, 1])
    kept, _ = ops.select(x, 0.5)
    padded, count, _ = ops.select.padded(x, 0.5)
    total = (
        ops.affine(x, None, w, shift=2).sum()
        + ops.sum_all([x, w])
        + ops.cube(x.T).sum()
        + kept.sum()
        + padded.sum()
    )
    return (
        total,
        kept,
        count,
        *changed,
        cache,
        *ops.numbers(w, [x.shape[0], 20]),
        ops.spell(w, suffix="!"),
        ops.convert(w, out_dtype=torch.float8_e5m2).float(),
        ops.ramp(x.shape[0], device=x.device),
        ops.either(w)[1],
        ops.either(device=CPU)[1],
    )


def test_every_definition_passes_opcheck():
    x, w = torch.randn(2, 3, requires_grad=True), torch.rand(3)
    cases = [
        (torch.ops.kinds.gather, (x.detach().T[::2],)),
        (torch.ops.kinds.add_views, (w, torch.ones(6)[::2], torch.ones(3))),
        (torch.ops.kinds.affine, (x, None, w, 2.0)),
        (torch.ops.kinds.either, (None, w.clone())),
        (torch.ops.kinds.axpy_all, ([x.detach()], [torch.ones(2, 3)], w)),
        (torch.ops.kinds.sum_all, ([x, w],)),
        (torch.ops.kinds.numbers, (w, [2, 5])),
        (torch.ops.kinds.spell, (w, "b", "c")),
        (torch.ops.kinds.convert, (w, torch.float16)),
        (torch.ops.kinds.cube, (x,)),
        (torch.ops.kinds.select, (x,)),
        (torch.ops.kinds_opkiln_padded.ramp, (3, 2.0, None, CPU)),
        (torch.ops.kinds.ramp, (3, 2.0, torch.float32, CPU)),
    ]

    for operator, arguments in cases:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    assert torch.ops.kinds.cube(w).equal(ops.cube(w)) and len(torch.ops.kinds.select(x)) == 2
    assert torch.ops.kinds.spell(w).equal(ops.spell(w)) and torch.ops.kinds.numbers(w, [2, 5])[
        1
    ].tolist() == [1, -4]


def test_one_compiled_graph_serves_every_size():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(everything, backend=counter, fullgraph=True, dynamic=True)

    for rows, width in ((4, 3), (5, 7), (9, 6)):
        x, w = torch.rand(rows, width, requires_grad=True), torch.rand(width)
        found, expected = compiled(x, w), everything(x, w)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y[0], x) for y in (found, expected)))
    assert counter.frame_count == 1


def test_an_exported_program_runs_in_a_new_process(shared_project):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return everything(x, w)

    shapes, saved = ({0: torch.export.Dim("rows", min=3)}, None), io.BytesIO()
    program = torch.export.export(Model(), (torch.rand(4, 3), torch.rand(3)), dynamic_shapes=shapes)
    torch.export.save(program, saved)
    (shared_project.root / "model.pt2").write_bytes(saved.getvalue())
    code = f"""
        import torch
        from tests.portable.test_torch import everything, ext
        ext.load()
        x, w = torch.rand(6, 3), torch.rand(3)
        found = torch.export.load({str(shared_project.root / "model.pt2")!r}).module()(x, w)
        torch.testing.assert_close(found, everything(x, w))
        print(len(found))
    """

    assert shared_project.run(code, cwd=REPOSITORY) == "13"


@pytest.mark.parametrize(
    ("backend", "dynamic"), [("aot_eager", True), ("aot_eager", None), ("inductor", True)]
)
def test_a_float_that_changes_does_not_recompile(backend, dynamic):
    def step(x, y, lr):
        ops.axpy_all([x.detach()], [y], x.detach()[0], lr)
        return ops.cube(x, lr), ops.scalars(y, lr, 0, 0, True)

    torch.compiler.reset()
    counter, counts = CompileCounterWithBackend(backend), []
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=dynamic)
    for lr in (0.1, 0.2, 0.3, 1e-30, 5.0):
        x, changed = torch.rand(2, 3, requires_grad=True), torch.ones(2, 2, 3).unbind()
        found, expected = compiled(x, changed[0].clone(), lr), step(x, changed[1].clone(), lr)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (found, expected)))
        counts.append(counter.frame_count)

    assert counts == ([1] * 5 if dynamic else [1, 2, 2, 2, 2])
    with raises("cube: argument 'by' is -1e+39"):
        compiled(x, torch.ones(2, 3), -1e39)


def test_a_float_may_be_a_tensor_under_compile_and_a_gradient_may_still_compare_one(project):
    compiled = torch.compile(ops.cube, backend="aot_eager", fullgraph=True)
    assert [compiled(torch.ones(1), torch.tensor(by)).item() for by in (2.0, 3.0)] == [2, 3]

    code = """#include <opkiln/op.h>
        void f(opkiln::In<float> x, double by, opkiln::Out<float> y) { y[0] = by > 0 ? x[0] : -x[0]; }
        OPKILN_OP("signed(x[], by) -> y[]", f);"""
    vjp = {"signed": lambda grads, outputs, x, by: (grads[0] if by > 0 else -grads[0],)}
    signed = opkiln.load_inline("signs", code, framework="portable", vjp=vjp).signed
    compiled, x = (
        torch.compile(signed, backend="aot_eager", dynamic=True),
        torch.tensor(1.0, requires_grad=True),
    )
    assert [torch.autograd.grad(compiled(x, by), x)[0].item() for by in (2.0, -2.0, 3.0)] == [1, -1, 1]
    with pytest.raises(opkiln.DeclarationError, match="'vjp' must name each function's operator"):
        opkiln.load_inline("signs", code, framework="portable", vjp=print)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autograd_hears_of_a_change_to_an_item(mode):
    x, factor = torch.ones(2, requires_grad=True), torch.ones(2)
    product = (x * factor).sum()
    with mode():
        ops.clear_all([torch.ones(1), factor])

    with raises("inplace operation"):
        product.backward()
    with raises("clear_all: argument 'xs' is changed in place, so there is no gradient"):
        ops.clear_all([factor, x * 2])


def test_torch_ops_itself_checks_what_it_can_see():
    with raises("spell: argument 'word' has a zero"):
        torch.ops.kinds.spell(torch.ones(1), "a\0b")
    with raises("cube: argument 'by' is -1e+39"):
        torch.ops.kinds.cube(torch.ones(1), -1e39)
    with raises("either: argument 'a' is on cpu, but 'device' is cuda"):
        torch.ops.kinds.either(torch.ones(1), device=torch.device("cuda"))
    with raises("sum_all: item 1 of argument 'xs' is not dense"):
        torch.ops.kinds.sum_all([torch.ones(1), torch.ones(1).to_sparse()])


def test_an_edit_may_add_remove_or_rename_arguments_and_operators(project):
    script = """
        import pathlib, torch
        head = "#include <opkiln/op.h>\\nusing namespace opkiln;\\n"
        edits = [
            ('void f(In<float> x, Out<float> y) { y[0] = x[0] + 1; } OPKILN_OP("f(x[1]) -> y[1]", f);', {}),
            ('void f(In<float> x, double by, Out<float> y) { y[0] = x[0] + by; } OPKILN_OP("f(x[1], by) -> y[1]", f); OPKILN_OP("g(x[1], by) -> y[1]", f);', {"by": 2.0}),
            ('void f(In<float> x, double by, Out<float> y) { y[0] = x[0] + by; } OPKILN_OP("f(x[1], step) -> y[1]", f);', {"step": 3.0}),
            ('void f(In<float> x, List<int64_t> k, Saved<float>, Out<float> y) { y[0] = x[0] + k[0]; } OPKILN_OP("f(x[1], k) -> (s[], y[<=1])", f);', {"k": [4]}),
        ]
        ext = opkiln.Extension("edited", "a.cpp", framework="portable", cflags=["-O0"])
        ext.vjp("f")(lambda grads, outputs, x, *others: (x * 0 + grads[-1].sum() * 7,))
        compiled = torch.compile(lambda x, named: ext.ops.f(x, **named), backend="aot_eager", fullgraph=True)
        x, earlier, held = torch.zeros(1, requires_grad=True), [], []
        for code, named in [*edits, edits[0]]:
            pathlib.Path("a.cpp").write_text(head + code)
            earlier.append((ext.load().f, named, ext.ops.f(x, **named)))
            held += [each for name in dir(ext.ops) for each in (getattr(torch.ops.edited, name), getattr(torch.ops.edited, name).default)]
            print(*(f(x, **named).item() for f in (ext.ops.f, torch.ops.edited.f)), compiled(x, named).item(), hasattr(torch.ops.edited, "g"))
        print([(f(x, **named).item(), torch.autograd.grad(y, x)[0].item()) for f, named, y in earlier])
        outcomes = set()
        for stale in held:
            for arguments in ((x,), (x, 2.0)):
                try:
                    outcomes.add(stale(*arguments).item())
                except RuntimeError:
                    outcomes.add(-1)
        print(sorted(outcomes))
    """

    assert project.run(script).splitlines() == [
        "1.0 1.0 1.0 False",
        "2.0 2.0 2.0 True",
        "3.0 3.0 3.0 False",
        "4.0 4.0 4.0 False",
        "1.0 1.0 1.0 False",
        "[(1.0, 7.0), (2.0, 7.0), (3.0, 7.0), (4.0, 7.0), (1.0, 7.0)]",
        "[-1, 1.0]",
    ]


def test_inductor_follows_an_edit_to_the_arguments(project):
    script = """
        import pathlib, torch
        ext = opkiln.Extension("induced", "a.cpp", framework="portable", cflags=["-O0"])
        ext.vjp("f")(lambda grads, outputs, *inputs: (grads[0],))
        for rule, types, value in [
            ("f(x[], a=2) -> y[]", "int a, Out<float> y", "a"),
            ("f(x[], a=4) -> y[]", "int a, Out<float> y", "a"),
            ("f(x[], b=5) -> (y[], z[])", "int b, Out<float> y, Saved<float>", "b"),
            ("f(x[]) -> y[]", "Out<float> y", "6"),
        ]:
            code = f'using namespace opkiln; void f(In<float>, {types}) {{ y[0] = {value}; }} OPKILN_OP("{rule}", f);'
            pathlib.Path("a.cpp").write_text("#include <opkiln/op.h>\\n" + code)
            for function in (ext.load().f, torch.ops.induced.f):
                x = torch.ones((), requires_grad=True)
                y = torch.compile(lambda x: function(x), fullgraph=True)(x)
                print(y.item(), torch.autograd.grad(y, x)[0].item())
    """

    printed = project.run(script, TORCHINDUCTOR_CACHE_DIR=project.folder / "inductor")

    assert printed.splitlines() == [f"{n}.0 1.0" for n in (2, 4, 5, 6) for _ in "ab"]


def test_a_float_that_comes_from_a_size_stays_dynamic_in_an_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.cube(x, 1 / x.shape[0]), ops.cube(x, x.shape[0])

    program = torch.export.export(Model(), (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim("n")},))

    for module in (program.module(), program.run_decompositions().module()):
        assert [y[0].item() for y in module(torch.ones(16))] == [1 / 16, 16]


def test_torch_gets_the_latest_build_even_if_an_earlier_one_is_called_first(project):
    script = """
        code = '#include <opkiln/op.h>\\nvoid f(opkiln::In<float>, opkiln::Out<float> y) { y[0] = %d; } OPKILN_OP("f(x) -> y[]", f);'
        old, new = (opkiln.load_inline("late", code % n, framework="portable", cflags=["-O0"]).f for n in (1, 2))
        import torch
        print([f(torch.ones(1)).item() for f in (old, new)], torch.ops.late.f(torch.ones(1)).item())
    """

    assert project.run(script) == "[1.0, 2.0] 2.0"
