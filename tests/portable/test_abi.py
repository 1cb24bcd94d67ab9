"""What a shipped library holds: the layout of its structures, and libraries that are older or newer than opkiln."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import opkiln
from opkiln._portable import Adapter, abi
from opkiln._portable.bindings.numpy import entry as numpy_entry
from opkiln._portable.bindings.torch import entry
from tests.stored.freeze import sources_of
from tests.support import clang

KINDS = Path(__file__).with_name("portable_kinds.cpp")
# No offset here may ever change. A new field is added at the end of its line.
FROZEN = {
    "OpkilnParameter": "role=0 kind=1 bytes=2 flags=3",
    "OpkilnValue": "data=0 shape=8 ndim=16 size=24 scalar=32 strides=40 count=48 flags=56 name=64",
    "OpkilnThreads": "split=0 count=8 lend=16 pool=24 limit=32",
    "OpkilnBlock": "bytes=0 data=8 owner=16",
    "OpkilnAllocator": "allocate=0 release=8 context=16",
    "OpkilnCall": "values=0 stream=8 device_index=16 threads=24 error=64 allocator=72",
    "OpkilnKernel": "count=0 parameters=8 run=16 xla_handler=24 body=32 owner=40",
    "OpkilnTorchEntry": "function=0 binding=8",
    "OpkilnOperator": "rule=0 file=8 line=16 device_type=24 count=32 kernels=40 torch=48 next=80 torch_call=88 numpy_call=96 names=104",
    "OpkilnLibrary": "size=0 needs=8 parameter_size=16 value_size=24 call_size=32 kernel_size=40 operator_size=48 "
    "torch_binding_size=56 operators=64 numpy_binding_size=72 read_numpy_binding=80",
    "Step": "code=0 parameter=8 first=16 second=24",
    "xla::Source": "kind=0 index=8 size=16 word=24",
    "numpy::Binding": "ndarray=0 error_type=64 call=72 raise=160 header=168 count=176 kernels=184 dtypes=192 steps=200 "
    "returned_count=208 returned=216 cores=224 getenv=232 atol=240",
    "torch::Kind": "dtype=0 layout=4 device_type=8 device_index=12",
    "torch::Binding": "shim=0 names=8 count=16 kernels=24 kinds=32 steps=40 decide=48 call=56 item_steps=64 initial=72 "
    "chosen_output=80 takes_device=88 byte_dtype=96 count_dtype=100 interrupt=104",
    "torch::Shim": "dim=0 sizes=8 dtype=16 layout=24 device_type=32 device_index=40 is_contiguous=48 const_data=56 "
    "mutable_data=64 empty_strided=72 copy=80 release=88 parallel_for=96 current_stream=104 strides=112 list_size=120 "
    "list_item=128 release_list=136 string_text=144 string_length=152 release_string=160 release_optional=168 check=176 view=184",
}
MIRRORS = {
    "OpkilnParameter": abi._Parameter, "OpkilnValue": abi.Value, "OpkilnBlock": abi.Block, "OpkilnCall": abi.Call,
    "OpkilnAllocator": abi.Allocator, "OpkilnKernel": abi._Kernel, "OpkilnTorchEntry": abi.TorchEntry,
    "OpkilnOperator": abi._Operator, "OpkilnLibrary": abi._Library, "torch::Kind": entry._Kind, "torch::Binding": entry.Binding,
    "numpy::Binding": numpy_entry.Binding,
}  # fmt: skip
NUMBERS = {"STRIDED": 1, "OPTIONAL": 2, "LIST": 4, "ABSENT": 1, "BOUNDED": 2, "COPY": 4, "BROADCAST": 8, "MOST_SIZES": 512, "ERROR_LENGTH": 1024}  # fmt: skip
ADD = """#include <opkiln/op.h>
    void add(opkiln::In<float> x, opkiln::InOut<float> y, opkiln::InOut<float> z, double by) {
      OPKILN_CHECK(by != 13, "unlucky");
      for (int64_t i = 0; i < x.size(); ++i) y[i] += x[i] * by, z[i] += 1;
    }
    OPKILN_OP("add(x[n], y[n], z[n], by)", add);
"""


def test_the_layout_is_frozen_in_cxx_and_in_python(project):
    offsets = {name: dict(field.split("=") for field in fields.split()) for name, fields in FROZEN.items()}
    checks = [f"offsetof({name}, {field}) == {at}" for name in offsets for field, at in offsets[name].items()]
    checks += [
        f"sizeof({name}) == {ctypes.sizeof(MIRRORS[name])}" for name in MIRRORS if name != "OpkilnKernel"
    ]
    checks += [f"OPKILN_{name} == {n}" for name, n in (NUMBERS | {"CPU": 1, "CUDA": 2}).items()]
    text = "".join(f"static_assert({check});\n" for check in checks)
    source = project.write("a.cpp", f"#include <opkiln/op.h>\nusing namespace opkiln::detail;\n{text}")

    subprocess.run(["g++", "-std=c++17", "-fsyntax-only", f"-I{Adapter.folder}", source], check=True)

    for name, mirror in MIRRORS.items():
        shared = [field for field, _ in mirror._fields_ if field in offsets[name]]
        assert [str(getattr(mirror, field).offset) for field in shared] == [
            offsets[name][field] for field in shared
        ]
        assert len(mirror._fields_) - len(shared) == (2 if name in ("OpkilnCall", "numpy::Binding") else 0)
    assert {name: getattr(abi, name) for name in NUMBERS} == NUMBERS


def test_the_header_has_the_layout_of_xlas_own_and_no_warnings(project):
    fields = {
        "Frame CallFrame": "extension=extension_start api context=ctx arguments=args results=rets attributes=attrs",
        "Buffers Args": "count=size items=args",
        "Attributes Attrs": "count=size items=attrs",
        "Buffer Buffer": "dtype data rank dims",
        "Words Array": "count=size data",
        "NewMemory DeviceMemory_Allocate_Args": "context=ctx bytes=size alignment data",
        "OldMemory DeviceMemory_Free_Args": "context=ctx bytes=size data",
        "Metadata Metadata": "version=api_version traits",
        "Extension Metadata_Extension": "type=extension_base.type metadata",
        "NewError Error_Create_Args": "message code=errc",
        "OldError Error_Destroy_Args": "error",
        "Query Stream_Get_Args": "context=ctx answer=stream",
        "Query ThreadPool_NumThreads_Args": "context=ctx answer=num_threads",
        "Task ThreadPool_Schedule_Args": "context=ctx task data",
        "Api Api": "create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy get_stream=XLA_FFI_Stream_Get "
        "allocate=XLA_FFI_DeviceMemory_Allocate release=XLA_FFI_DeviceMemory_Free "
        "schedule=XLA_FFI_ThreadPool_Schedule count_threads=XLA_FFI_ThreadPool_NumThreads",
    }
    checks = [
        f"static_assert(offsetof(opkiln::detail::xla::{types.split()[0]}, {pair.split('=')[0]}) == "
        f"offsetof(XLA_FFI_{types.split()[1]}, {pair.split('=')[-1]}));\n"
        for types, pairs in fields.items()
        for pair in pairs.split()
    ]
    for ours, theirs in (("int32", "S32"), ("float32", "F32")):
        checks.append(f"static_assert(opkiln::detail::xla::{ours}_dtype == XLA_FFI_DataType_{theirs});\n")
    source = project.write("a.cpp", f'#include "{KINDS}"\n#include <xla/ffi/api/c_api.h>\n{"".join(checks)}')

    for compiler, standard, more in (("g++", "17", ["-fpermissive"]), (clang(), "20", [])):
        words = [
            "-fsyntax-only",
            f"-std=c++{standard}",
            "-Wall",
            "-Wextra",
            "-Wshadow",
            "-Wconversion",
            *more,
        ]
        done = subprocess.run(
            [
                compiler,
                *words,
                "-Wno-unused-parameter",
                f"-I{Adapter.folder}",
                "-isystem",
                jax.ffi.include_dir(),
                source,
            ],
            capture_output=True,
            text=True,
        )
        assert (done.returncode, re.findall(r".*include/opkiln.*warning.*", done.stderr)) == (0, []), (
            done.stderr
        )


def test_a_library_of_the_first_abi_runs_and_may_be_replaced_by_one_of_the_second(project, tmp_path):
    released = next(sources_of("0b60e0a", tmp_path).rglob("opkiln/op.h")).parent.parent
    project.write("a.cpp", ADD)
    for fields in ({"include_dirs": [released]}, {}, {"include_dirs": [released]}):
        ext = project.extension("first", "a.cpp", framework="portable", cflags=["-O0"], **fields)
        add = ext.load().add
        assert add._operator.schema.first.layout.version == (1 if fields else 2)

        for make in (np.array, torch.tensor, jax.numpy.array):
            x, y = make(np.float32([1, 2])), make(np.float32([10, 0, 20, 0]))
            assert [found.tolist() for found in add(x, y[::2], y[1::2], 2)] == [[12, 24], [1, 1]]
        with pytest.raises(RuntimeError, match="add: argument 'z' shares memory with 'y'"):
            torch.ops.first.add(torch.ones(2), y := torch.ones(2), y, 1)
        if fields:
            with pytest.raises(
                RuntimeError, match="'by' is traced, but an earlier opkiln built this library"
            ):
                jax.jit(add)(x, x, x, 2.0)


def test_a_library_whose_structures_have_grown_runs_unless_it_needs_more(project):
    later = shutil.copytree(Adapter.folder, project.root / "later")
    for name in ("abi.h", "torch.h", "numpy.h"):
        text = (path := later / "opkiln/detail" / name).read_text()
        grown = r"(?s)(struct (?:Opkiln(?:Parameter|Value|Call|Kernel|Operator|Library)|Binding) \{.*?)\n\};"
        path.write_text(re.sub(grown, r"\1\n  uint8_t appended[21];\n};", text))
    project.write("a.cpp", ADD + "void f(opkiln::List<opkiln::In<float>> x, opkiln::Out<float> y) { y[0] = x[1][0]; }"
                  'OPKILN_OP("second(x[n]) -> y[<=1]", f);')  # fmt: skip
    ext = project.extension("later", "a.cpp", framework="portable", include_dirs=["later"], cflags=["-O0"])

    assert ext.ops.add._operator.schema.first.layout[1:] == (25, 96, 120, 136, 272)
    for make in (np.array, torch.tensor, jax.numpy.array):
        x, y, z = (make(np.float32([n])) for n in (1, 2, 3))
        assert [found.item() for found in (*ext.ops.add(x, y, z, 2), ext.ops.second([y, x]))] == [4, 4, 1]
        with pytest.raises(RuntimeError, match="item 1 of argument 'x' has the shape"):
            ext.ops.second([x, x[0]])
    project.write("a.cpp", ADD + "static auto later = opkiln::detail::library.needs = 1;")
    with pytest.raises(opkiln.LoadError, match="needs a newer opkiln"):
        ext.load()


def test_no_exception_of_a_library_reaches_torch(project):
    """torch has to throw its own: on Windows it could not catch ours. Only for its own does it show a C++ stack."""
    project.write("a.cpp", ADD)
    code = """
        import torch
        opkiln.load("throws", "a.cpp", framework="portable", cflags=["-O0"])
        for x, by in ((torch.ones(1), 13), (torch.ones(2), 1), (None, 1)):
            try:
                torch.ops.throws.add(x, torch.ones(1), torch.ones(1), by)
            except RuntimeError as error:
                print(str(error).startswith("add: "), "Exception raised from" in str(error))
    """

    assert project.run(code, TORCH_SHOW_CPP_STACKTRACES=1, TORCH_DISABLE_ADDR2LINE=1).split() == ["True"] * 6


def test_a_source_compiles_only_the_parts_of_the_entries_that_it_uses(project):
    def parts(source):
        listed = subprocess.check_output(
            ["nm", "-C", project.extension("parts", source, framework="portable", cflags=["-O0"]).build()]
        )
        return [part for part in (b"unpack", b"are_separate", b"run_in_parts") if part in listed]

    assert parts(project.write("a.cpp", ADD)) == [b"are_separate"]
    assert (
        parts(project.write("a.cpp", ADD.replace("InOut", "In").replace("y[i] += x[i] * by, z[i] += 1", "")))
        == []
    )
