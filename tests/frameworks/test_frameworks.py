"""JAX, Paddle, plain C libraries from elsewhere, and all the frameworks together."""

import shutil
import subprocess

import pytest

import opkiln
from tests.support import REPOSITORY

HANDLER = """
    #include "xla/ffi/api/c_api.h"
    extern "C" XLA_FFI_Error *constant(XLA_FFI_CallFrame *frame) {{
      if (frame->extension_start) {{
        XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
        metadata->api_version = {{XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, {minor}}};
        metadata->traits = 0;
      }} else {{
        *(int *)((XLA_FFI_Buffer *)frame->rets.rets[0])->data = {value};
      }}
      return nullptr;
    }}
    extern "C" void *not_a_handler(void *) {{ return nullptr; }}
"""


@pytest.fixture(scope="module")
def examples(shared_project):
    shutil.copytree(REPOSITORY / "examples", shared_project.root, dirs_exist_ok=True)
    return shared_project


@pytest.mark.parametrize("framework", ["ctypes", "jax", "paddle"])
def test_the_example_runs_and_imports_no_other_framework(examples, framework):
    printed = examples.run(
        f"""
        import runpy, sys
        sys.modules["tvm_ffi"] = None  # where it is installed, Paddle imports it, and it imports torch
        runpy.run_path("{framework}/cubes.py", run_name="__main__")
        print({{"torch", "jax", "paddle"}} & set(sys.modules) - {{"{framework}"}})
        """
    )

    assert printed.splitlines()[-2:] == ["[1.0, 8.0] [3.0, 12.0]", "set()"]


def test_all_three_frameworks_work_in_one_process(examples):
    from tests.support import python_module

    examples.write("module.c", python_module("module", 8))

    printed = examples.run(
        """
        import runpy, torch, numpy, paddle
        with_jax, with_paddle = (runpy.run_path(f"{name}/cubes.py") for name in ("jax", "paddle"))
        x = paddle.to_tensor([2.0], stop_gradient=False)
        y, slope = with_paddle["ext"].ops.power_and_slope(x, 3.0)
        y.backward()
        print(with_jax["cube"](numpy.float32(2)), y.item(), opkiln.load("module", ["module.c"], framework="torch").answer())
        import inspect
        print(slope.item(), x.grad.item(), inspect.signature(with_paddle["ext"].ops.power_and_slope))
        """
    )

    assert printed.splitlines()[-2:] == [
        "8.0 8.0 8",
        "12.0 12.0 (x: 'paddle.Tensor', exponent: 'float') -> 'list[typing.Any]'",
    ]


def test_a_taken_paddle_name_is_an_error_and_a_loaded_library_is_adopted(examples):
    built = examples.extension(
        "powers", ["power.cpp"], framework="paddle", root=examples.root / "paddle"
    ).build()
    subprocess.run(["strip", "-s", built, "-o", examples.root / "stripped.so"], check=True)
    (examples.root / "other.so").write_bytes((examples.root / "stripped.so").read_bytes() + b"another build")

    printed = examples.run(
        """
        import os, runpy, paddle
        from paddle.utils.cpp_extension import load_op_meta_info_and_register_op
        load_op_meta_info_and_register_op(os.path.abspath("stripped.so"))
        def attempt(extension):
            try:
                extension.load()
            except opkiln.LoadError as error:
                print(error)
        attempt(runpy.run_path("paddle/cubes.py")["ext"])
        adopted = opkiln.load("adopted", library="stripped.so", framework="paddle")
        print(dir(adopted), adopted.power_and_slope(paddle.to_tensor([3.0]), 2.0)[0].item())
        attempt(opkiln.Extension("rival", library="other.so", framework="paddle"))
        """
    ).splitlines()[-3:]

    assert "'powers': it registers the operator 'power_and_slope', which Paddle or other code" in printed[0]
    assert printed[1] == "['power_and_slope'] 9.0"
    assert "'rival': it registers the operator 'power_and_slope', which extension 'adopted'" in printed[2]


def test_paddles_own_torch_headers_and_its_other_libraries_are_found(project):
    project.write(
        "a.cpp", "#if !__has_include(<ATen/ATen.h>) || !__has_include(<torch/all.h>)\n#error\n#endif"
    )

    assert project.extension("a", ["a.cpp"], framework="paddle", libraries=["common"]).build().exists()


def test_a_jax_edit_takes_effect_and_a_wrong_api_version_is_refused_before_registering(project):
    texts = [HANDLER.format(minor=minor, value=value) for minor, value in ((99, 0), (1, 1), (1, 2))]

    printed = project.run(
        f"""
        import jax, pathlib
        ext = opkiln.Extension("constants", ["a.cpp"], framework="jax")
        def call(name):
            try:
                print(jax.jit(lambda: getattr(ext.load(), name)(jax.ShapeDtypeStruct((), "int32"))())())
            except opkiln.LoadError as error:
                print(error)
        for text in {texts!r}:
            pathlib.Path("a.cpp").write_text(text)
            call("constant")
        call("not_a_handler")
        """
    ).splitlines()

    assert "the handler 'constant' is built for XLA FFI 0.99, but this jaxlib takes 0.1 to" in printed[0]
    assert printed[1:3] == ["1", "2"]
    assert "'not_a_handler' is not an XLA FFI handler" in printed[3]


def test_a_library_from_elsewhere_that_is_missing_broken_or_replaced_is_named(project):
    extension, path = project.extension("elsewhere", library="lib.so"), project.root / "lib.so"
    assert "Build it first" in extension.status().reasons[0]
    path.write_bytes(project.answer(31337).build().read_bytes()[:3000])
    with pytest.raises(opkiln.LoadError, match="is truncated"):
        extension.load()

    shutil.copy(project.answer(31337).build(), path)
    assert extension.ops.answer() == 31337 and extension.build() == path

    path.unlink()
    shutil.copy(project.answer(31338).build(), path)
    with pytest.raises(opkiln.LoadError, match="has changed since this process loaded it"):
        extension.load()


def test_an_extensions_own_library_is_adopted_by_path(project):
    extension = project.answer(31339)

    assert extension.ops.answer is project.extension("again", library=extension.build()).ops.answer
