"""One extension offers a C++ interface to others."""

import pickle

import pytest

import opkiln
from opkiln._platform.linux.elf import ElfFile
from tests.frameworks.test_frameworks import HANDLER
from tests.installers import PYPROJECT, build
from tests.packaging.test_wheels import unpack

HEADER = (
    '#pragma once\n#include "core_export.h"\nnamespace core { CORE_API int value(); CORE_API int calls(); }\n'
)
# It does not include the header that declares its functions.
CORE = "static int count;\nint inner() {{ return {}; }}\nnamespace core {{ int value() {{ count++; return inner(); }} int calls() {{ return count; }} }}"
USER = '#include <core.h>\nint inner() { return 1000; }\nextern "C" int total() { return core::value() + inner(); }'


@pytest.fixture
def core(project):
    project.write("core/include/core.h", HEADER)
    project.write("core/core.cpp", CORE.format(1))
    project.write("user/user.cpp", USER)
    return project.extension("core", ["core.cpp"], root=project.root / "core", public_headers=["include/*.h"])


def user_of(project, *depends, name="user"):
    return project.extension(name, ["user.cpp"], root=project.root / "user", depends=depends)


def test_only_what_the_macro_marks_is_exported_and_equal_inner_names_stay_apart(project, core):
    assert user_of(project, core).ops.total() == 1001

    with ElfFile(str(core.build())) as library:
        exported = {symbol.name for symbol in library.dynamic_symbols() if symbol.defined}
    audit = project.command("audit", core.build(), "--headers", "core/include")
    assert audit.returncode == 0 and "exports 2 of the 2 functions" in audit.stdout
    assert exported == {"_ZN4core5valueEv", "_ZN4core5callsEv"}


def test_equal_inner_names_stay_apart_without_public_headers_too(project):
    project.write(
        "base.cpp", "int inner() { return 1; }\nint shared = 2;\nint offered() { return inner() + shared; }"
    )
    project.write(
        "top.cpp",
        'int inner() { return 10; }\nint shared = 20, offered();\nextern "C" int total() { return offered() + inner() + shared; }',
    )

    assert (
        project.extension("top", ["top.cpp"], depends=[project.extension("base", ["base.cpp"])]).ops.total()
        == 33
    )


def test_a_dependency_loads_first_and_a_change_in_it_reaches_its_dependants(project, core):
    project.write("core/core.cpp", CORE.format(2))
    order, user = [], user_of(project, core)
    user.on_load(lambda ops: order.append("user"))
    core.on_load(lambda ops: order.append("core"))
    assert user.status().origin == "build"
    assert user.ops.total() == 1002 and order == ["core", "user"]
    project.compiled()

    project.write("core/core.cpp", CORE.format(3))
    assert user.load().total() == 1003
    assert project.compiled() == ["core.cpp"]

    project.write("core/include/core.h", HEADER + "#define inner() renamed()")
    assert user.load().total() == 1003
    assert project.compiled() == ["core.cpp", "user.cpp"]


def test_siblings_and_indirect_dependencies(project, core):
    project.write("core/core.cpp", CORE.format("LEVEL"))
    project.write("middle.cpp", "")
    users = [
        user_of(
            project,
            project.extension(
                "middle", ["middle.cpp"], depends=[core.specialize(f"l{level}", defines={"LEVEL": level})]
            ),
        )
        for level in (4, 5)
    ]

    assert [pickle.loads(pickle.dumps(user)).ops.total() for user in users] == [1004, 1005]


def test_a_function_that_is_not_marked_is_explained(project, core):
    project.write("user/user.cpp", 'int inner();\nextern "C" int total() { return inner(); }')

    with pytest.raises(opkiln.LoadError, match=r"(?s)inner\(\).*'core' defines it.*'public_headers'"):
        user_of(project, core).load()

    project.write(
        "user/user.cpp", 'namespace core { int value(); }\nextern "C" int total() { return core::value(); }'
    )
    with pytest.raises(opkiln.LoadError, match=r"(?s)core::value\(\).*Add that extension to 'depends'"):
        user_of(project).load()


def test_a_cycle_or_a_wrong_dependency_is_a_declaration_error(project):
    tables = (
        f"[extensions.{a}]\nframework = 'ctypes'\nsources = ['a.c']\ndepends = ['{b}']\n"
        for a, b in ("ab", "bc", "cb")
    )
    with pytest.raises(opkiln.DeclarationError, match="cycle: b -> c -> b"):
        opkiln.Extension.from_file(project.write("opkiln.toml", "".join(tables)), "a")
    with pytest.raises(opkiln.DeclarationError, match="a list of Extension objects"):
        project.extension("a", ["a.c"], depends=["core"])


def test_one_core_serves_a_torch_and_a_jax_binding_from_a_wheel(project):
    from tests.support import python_module

    project.write("pyproject.toml", PYPROJECT)
    project.write("mypkg/__init__.py", "")
    project.write("mypkg/include/core.h", HEADER)
    project.write("mypkg/core.cpp", CORE.format(7))
    project.write("mypkg/for_torch.cpp", "#include <core.h>\n" + python_module("for_torch", "core::calls()"))
    project.write("mypkg/for_jax.cpp", "#include <core.h>\n" + HANDLER.format(minor=1, value="core::value()"))
    bindings = "".join(
        f"[extensions.for_{name}]\nframework = '{name}'\nsources = ['for_{name}.cpp']\ndepends = ['core']\n"
        for name in ("torch", "jax")
    )
    project.write(
        "mypkg/opkiln.toml",
        bindings
        + "[extensions.core]\nframework = 'ctypes'\nsources = ['core.cpp']\npublic-headers = ['include/core.h']",
    )
    wheel = build(project, OPKILN_PREBUILD="all")[0]
    assert project.command("audit", wheel).returncode == 0
    site = unpack(project, wheel)
    code = """
        import jax
        with_jax, with_torch = (opkiln.Extension.from_package("mypkg", f"for_{name}") for name in ("jax", "torch"))
        print(with_jax.ops.constant(jax.ShapeDtypeStruct((), "int32"))(), with_torch.ops.answer(), with_torch.status().origin)
    """

    assert project.run(code, cwd=site, OPKILN_JIT=0) == "7 1 prebuilt"

    (site / "mypkg/core.cpp").write_text(CORE.format(8))
    assert project.run(code, cwd=site) == "8 1 build"


def test_an_extension_calls_atens_cpu_and_meta_kernels_directly(project):
    import torch

    project.write(
        "direct.cpp",
        """
        #include <torch/script.h>
        #include <ATen/ops/add_cpu_dispatch.h>
        #include <ATen/ops/add_meta_dispatch.h>
        TORCH_LIBRARY(direct_add, m) {
          m.def("on_cpu", [](const at::Tensor &a, const at::Tensor &b) { return at::cpu::add(a, b, 2); });
          m.def("on_meta", [](const at::Tensor &a, const at::Tensor &b) { return at::meta::add(a, b); });
        }
        """,
    )

    ops = project.extension("direct", ["direct.cpp"], framework="torch", cflags=["-O0"]).load()

    assert ops.on_cpu(torch.tensor([1, 2]), torch.tensor([10, 20])).tolist() == [21, 42]
    result = ops.on_meta(torch.empty(3, 1, device="meta"), torch.empty(4, device="meta", dtype=torch.double))
    assert (result.shape, result.dtype, result.device.type) == ((3, 4), torch.double, "meta")
    assert project.compiled() == ["direct.cpp"]
