"""A portable operator beside torch's loader, apache-tvm-ffi and a hand-written XLA handler.

python -m benchmarks.portable
"""

import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import heading, measure, show
from benchmarks.torch_load import TEN_LINES
from tests import corpus
from tests.support import REPOSITORY

LOOP = "for (int64_t i = 0; i < n; ++i) out[i] = in[i] * in[i] + by;"
SOURCES = {
    "torch.cpp": TEN_LINES,
    "portable.cpp": f"""
        #include <opkiln/op.h>
        void shifted(opkiln::In<float> in, double by, opkiln::Out<float> out) {{ const int64_t n = in.size(); {LOOP} }}
        OPKILN_OP("shifted(x[n], by) -> y[n]", shifted);
    """,
    "more.cpp": f"""
        #include <opkiln/op.h>
        template <class Y>
        void shifted(opkiln::In<float> in, double by, Y out) {{ const int64_t n = in.size(); {LOOP} }}
        OPKILN_OP("shifted(x[*], by) -> y[*]", shifted<opkiln::Out<float>>);
        OPKILN_OP("bare(x[*], by) -> y[*]", shifted<opkiln::Out<float>>);
        OPKILN_OP("into(x[*], by, y[*])", shifted<opkiln::InOut<float>>);
        void slope(opkiln::In<float> dy, opkiln::In<float> x, opkiln::Out<float> dx) {{
          for (int64_t i = 0; i < x.size(); ++i) dx[i] = 2 * x[i] * dy[i];
        }}
        OPKILN_OP("slope(dy[*], x[*]) -> dx[*]", slope);
    """,
    "tvm.cpp": f"""
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/function.h>
        void shifted(tvm::ffi::TensorView x, double by, tvm::ffi::TensorView y) {{
          const float *in = static_cast<float *>(x.data_ptr());
          float *out = static_cast<float *>(y.data_ptr());
          const int64_t n = x.numel();
          {LOOP}
        }}
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(shifted, shifted);
    """,
    "xla.cpp": f"""
        #include <xla/ffi/api/ffi.h>
        namespace ffi = xla::ffi;
        static ffi::Error run(ffi::Buffer<ffi::F32> x, double by, ffi::ResultBuffer<ffi::F32> y) {{
          const float *in = x.typed_data();
          float *out = y->typed_data();
          const int64_t n = x.element_count();
          {LOOP}
          return ffi::Error::Success();
        }}
        XLA_FFI_DEFINE_HANDLER_SYMBOL(shifted, run,
            ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Attr<double>("by").Ret<ffi::Buffer<ffi::F32>>());
    """,
}
LOADS = {
    "torch": "from torch.utils.cpp_extension import load; "
    "shifted = load('bench', ['torch.cpp'], extra_cflags=['-O3']).shifted",
    "opkiln": "import opkiln; ext = opkiln.Extension('bench', 'portable.cpp', framework='portable'); "
    "shifted = ext.ops.shifted",
    "tvm": "import tvm_ffi.cpp; tvm = tvm_ffi.cpp.load('bench', cpp_files=['tvm.cpp'], extra_cflags=['-O3']); "
    "shifted = lambda x, by: (y := torch.empty_like(x), tvm.shifted(x, by, y))[0]",
}
FIRST_RUNS = 7
KERNELS = REPOSITORY / "examples/kernels"
# The cases take turns, so that they share whatever else the machine is doing.
TIME_CASES = """
        rounds = [{name: timeit.timeit(case, number=number) for name, case in cases.items()} for _ in range(300)]
        print(json.dumps({name: 1e6 * min(times[name] for times in rounds) / number for name in cases}))
"""
TORCH_CALLS = f"""
        import json, timeit, numpy, torch
        {LOADS["tvm"]}
        @torch.library.custom_op("tvm::shifted", mutates_args=())
        def wrapped(x: torch.Tensor, by: float) -> torch.Tensor:
            y = torch.empty_like(x)
            tvm.shifted(x, by, y)
            return y
        {LOADS["opkiln"]}
        more = opkiln.Extension("more", "more.cpp", framework="portable")
        more.vjp("shifted", saves=["x"])(lambda grads, outputs, x, by: (more.ops.slope(grads[0], x),))
        # The same two kernels, by their quickest way, as a custom_op with its gradient.
        @torch.library.custom_op("peer::shifted", mutates_args=())
        def custom(x: torch.Tensor, by: float) -> torch.Tensor:
            return more.ops.bare(x, by)
        @torch.library.custom_op("peer::slope", mutates_args=())
        def slope(dy: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            return more.ops.slope(dy, x)
        custom.register_autograd(
            lambda ctx, dy: (slope(dy, *ctx.saved_tensors), None),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]))
        x, y, leaf, number = torch.rand(8), torch.rand(8), torch.rand(8, requires_grad=True), 200
        a = x.numpy()
        cases = {{
            "aten": lambda: torch.ops.aten.add(x, x),
            "torch.ops": lambda: torch.ops.bench.shifted(x, 1.0),
            "ext.ops": lambda: ext.ops.shifted(x, 1.0),
            "with vjp": lambda: more.ops.shifted(x, 1.0),
            "InOut": lambda: more.ops.into(x, 1.0, y),
            "backward": lambda: torch.autograd.grad(more.ops.shifted(leaf, 1.0), leaf, y),
            "custom_op backward": lambda: torch.autograd.grad(custom(leaf, 1.0), leaf, y),
            "numpy": lambda: ext.ops.shifted(a, 1.0),
            "vecdot": lambda: numpy.vecdot(a, a),
            "tvm numpy": lambda: tvm.shifted(a, 1.0, numpy.empty_like(a)),
            "tvm": lambda: wrapped(x, 1.0),
        }}
        {TIME_CASES}
"""
JAX_CALLS = f"""
        import json, timeit, jax, numpy
        {LOADS["opkiln"]}
        handler = opkiln.load("by_hand", "xla.cpp", framework="jax").shifted
        functions = {{
            "opkiln": jax.jit(lambda x: shifted(x, 1.0)),
            "by hand": jax.jit(lambda x: handler(jax.ShapeDtypeStruct(x.shape, x.dtype))(x, by=numpy.float64(1))),
        }}
        arrays, number = {{size: jax.numpy.ones(size) for size in (8, 100_000)}}, 20
        cases = {{
            f"{{name}} {{size}}": lambda function=function, x=x: function(x).block_until_ready()
            for size, x in arrays.items() for name, function in functions.items()
        }}
        {TIME_CASES}
"""
MAPPED = f"""
        import json, runpy, timeit, jax, torch
        norm = runpy.run_path("{REPOSITORY}/examples/portable/train.py")["ext"].ops.rms_norm
        x, w, number = torch.rand(4096, WIDTH), torch.rand(WIDTH), 3
        a, b = jax.numpy.asarray(x), jax.numpy.asarray(w)
        in_torch, direct, in_jax = torch.vmap(norm, (0, None)), jax.jit(norm), jax.jit(jax.vmap(norm, (0, None)))
        cases = {{
            "torch": lambda: norm(x, w),
            "torch vmap": lambda: in_torch(x, w),
            "jax": lambda: direct(a, b).block_until_ready(),
            "jax vmap": lambda: in_jax(a, b).block_until_ready(),
        }}
        {TIME_CASES}
"""
EXAMPLES = f"""
        import json, runpy, timeit, torch
        append = runpy.run_path("{KERNELS}/kv_cache/kv_cache.py")["ext"].ops.append
        step = runpy.run_path("{KERNELS}/adamw/adamw.py")["ext"].ops.step
        cache, k, v = torch.zeros(4, 2, 8, 4096, 128), torch.rand(4, 8, 1, 128), torch.rand(4, 8, 1, 128)
        keys, values = cache[:, 0], cache[:, 1]
        def by_indexing(at):
            keys[:, :, at : at + 1] = k
            values[:, :, at : at + 1] = v
        cases = {{"torch append": lambda: by_indexing(7), "append": lambda: append(k, v, keys, values, 7)}}
        number = 100
        {TIME_CASES.replace("print(json.dumps(", "found = ((")}
        cases, number = {{}}, 1
        for size in (64, 16384):
            lists = [[torch.rand(size) for _ in range(300)] for _ in range(4)]
            cases[f"torch {{size}}"] = lambda lists=lists, steps=[torch.ones(())] * 300: torch._fused_adamw_(
                *lists, [], steps, lr=1e-3, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8,
                amsgrad=False, maximize=False)
            cases[f"{{size}}"] = lambda lists=lists: step(*lists, 1, 1e-3)
        {TIME_CASES.replace("json.dumps(", "json.dumps(found | ")}
"""
EMULATED = f"""
        import json, sys, timeit, numpy
        sys.path.append("{REPOSITORY}")
        from tests.emulator.checks import extension
        total, x = extension().ops.total, numpy.ones((4096, 256), "int32")
        cases = {{"numpy": x.sum, "emulated": lambda: total(x)}}
        print(json.dumps({{name: 1e3 * min(timeit.repeat(case, number=1, repeat=5)) for name, case in cases.items()}}))
"""


def first_result(loader, scratch, variables):
    shutil.rmtree(scratch / loader, ignore_errors=True)
    code = f"""
        import json, time, torch
        x = torch.full([8], 2.0)
        start = time.perf_counter()
        {LOADS[loader]}
        assert shifted(x, 1.0)[0] == 5
        print(time.perf_counter() - start)
    """
    return measure(code, scratch, **variables)


def main(scratch):
    for name, text in SOURCES.items():
        (scratch / name).write_text(text)
    peer = corpus.installed("apache-tvm-ffi", "apache-tvm-ffi", options=["--no-deps"])
    variables = {"PYTHONPATH": str(peer), "TVM_FFI_CACHE_DIR": f"{scratch}/tvm"}
    first_results(scratch, variables)
    single_calls(scratch, variables)


def first_results(scratch, variables):
    runs = [[first_result(who, scratch, variables) for who in ("tvm", "opkiln")] for _ in range(FIRST_RUNS)]
    tvm, ours = map(statistics.median, zip(*runs, strict=True))
    heading("source to first result, caches empty", "peer")
    show("torch's load", "s", first_result("torch", scratch, variables), ours, 70)
    show("apache-tvm-ffi", "s", tvm, ours, 3)


def single_calls(scratch, variables):
    calls = measure(TORCH_CALLS, scratch, **variables)
    heading("a call on 8 floats, with its allocation", "peer")
    show("torch.ops, beside aten.add", "us", calls["aten"], calls["torch.ops"], 1)
    show("ext.ops, beside torch.ops plus 1 us", "us", calls["torch.ops"] + 1, calls["ext.ops"], 1)
    show("ext.ops, beside tvm-ffi in custom_op", "us", calls["tvm"], calls["ext.ops"], 3)
    show("with a vjp, beside aten.add", "us", calls["aten"], calls["with vjp"], 0.8)
    show("with an InOut, beside aten.add", "us", calls["aten"], calls["InOut"], 0.8)
    show("forward and backward, beside custom_op", "us", calls["custom_op backward"], calls["backward"], 2)
    show("NumPy, beside np.vecdot", "us", calls["vecdot"], calls["numpy"], 0.5)
    show("NumPy, beside tvm-ffi", "us", calls["tvm numpy"], calls["numpy"], 1)
    calls = measure(JAX_CALLS, scratch)
    heading("under jax.jit", "by hand")
    for size in (8, 100_000):
        show(f"{size:,} floats", "us", calls[f"by hand {size}"], calls[f"opkiln {size}"], 0.95)
    heading("RMSNorm under vmap, on 4,096 rows", "direct")
    for width in (128, 1024):
        calls = measure(MAPPED.replace("WIDTH", str(width)), scratch)
        for name in ("torch", "jax"):
            show(f"{name}, rows of {width:,}", "us", calls[name], calls[f"{name} vmap"], 1 / 1.2)
    calls = measure(EXAMPLES, scratch)
    heading("the examples, on the CPU", "torch")
    show("a token into a KV cache, beside indexing", "us", calls["torch append"], calls["append"], 1 / 1.5)
    for size in (64, 16384):
        show(f"AdamW on 300 tensors of {size:,}", "us", calls[f"torch {size}"], calls[f"{size}"], 1 / 1.5)
    calls = measure(EMULATED, scratch, OPKILN_EMULATE="1")
    heading("a CUDA kernel in the emulator", "NumPy")
    show("a sum by a million threads", "ms", calls["numpy"], calls["emulated"], calls["numpy"] / 1000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
