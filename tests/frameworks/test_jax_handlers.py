"""JAX handlers with stages and state, as symbols and as capsules of a Python module."""

import pytest

STATEFUL = r"""
    #include <Python.h>
    #include "xla/ffi/api/ffi.h"
    namespace ffi = xla::ffi;
    struct Seed { static inline ffi::TypeId id; int value; };
    static auto seed_info = ffi::MakeTypeInfo<Seed>();
    static int calls;
    static ffi::ErrorOr<std::unique_ptr<Seed>> sow(int64_t start) {
      return std::make_unique<Seed>(Seed{int(start)});
    }
    static ffi::Error reap(Seed *seed, ffi::ResultBuffer<ffi::S32> out) {
      *out->typed_data() = 2 * seed->value;
      return ffi::Error::Success();
    }
    XLA_FFI_DEFINE_HANDLER_SYMBOL(twice_instantiate, sow, ffi::Ffi::BindInstantiate().Attr<int64_t>("start"));
    XLA_FFI_DEFINE_HANDLER_SYMBOL(twice, reap, ffi::Ffi::Bind().Ctx<ffi::State<Seed>>().Ret<ffi::Buffer<ffi::S32>>());
    XLA_FFI_DEFINE_HANDLER_SYMBOL(late_initialize, sow, ffi::Ffi::BindInitialize().Attr<int64_t>("start"));
    extern "C" {
      XLA_FFI_Error *late(XLA_FFI_CallFrame *frame) { return twice(frame); }
      XLA_FFI_Error *alone(XLA_FFI_CallFrame *frame) { return twice(frame); }
      XLA_FFI_Error *twice_cuda_execute(XLA_FFI_CallFrame *frame) { return twice(frame); }
      XLA_FFI_Error *twice_cuda_instantiate(XLA_FFI_CallFrame *frame) { return twice_instantiate(frame); }
      void touch() { ++calls; }
    }
    #ifdef SYMBOLS
    XLA_FFI_DECLARE_TYPE_ID_SYMBOL(seed_type_id) { return &Seed::id; }
    XLA_FFI_DECLARE_TYPE_INFO_SYMBOL(seed_type_info) { return &seed_info; }
    #endif
    #ifdef MODULE
    #define CAPSULE(pointer) PyCapsule_New((void *)pointer, nullptr, nullptr)
    #define STAGES Py_BuildValue("{sNsN}", "instantiate", CAPSULE(twice_instantiate), "execute", CAPSULE(twice))
    #define GIVES(name, flags, value) {name, [](PyObject *, PyObject *given) { return ++calls, value; }, flags}
    static PyMethodDef methods[] = {
      GIVES("handler", METH_NOARGS, STAGES),
      GIVES("parts", METH_NOARGS, CAPSULE(twice)),
      GIVES("parts_instantiate", METH_NOARGS, CAPSULE(twice_instantiate)),
      GIVES("registrations", METH_NOARGS, Py_BuildValue("{sN}", "listed", STAGES)),
      GIVES("state_type", METH_NOARGS,
            Py_BuildValue("{sNsN}", "type_id", CAPSULE(&Seed::id), "type_info", CAPSULE(&seed_info))),
      GIVES("count", METH_VARARGS, PyLong_FromLong(calls)),
      {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "seeds", nullptr, -1, methods};
    PyMODINIT_FUNC PyInit_seeds() { return PyModule_Create(&module); }
    #endif
"""
START = """
    import inspect, jax, pickle
    shape = jax.ShapeDtypeStruct((), "int32")
    def load(*flags):
        return opkiln.load("seeds", "seeds.cpp", framework="jax", cflags=["-O0", *flags])
    def show(operator):
        try:
            call = operator(shape)
            print(call(start=21), jax.jit(lambda: call(start=4))())
        except opkiln.LoadError as error:
            print(error)
        except jax.errors.JaxRuntimeError:
            print("XLA raised")
"""


@pytest.fixture
def run(project):
    project.write("seeds.cpp", STATEFUL)
    return lambda code: project.run(f"{START}\n    {code}").splitlines()


def test_a_state_type_that_is_not_offered_is_an_error_and_offering_it_is_the_remedy(project, run):
    project.use("clang")

    printed = run(
        "bare, whole = load(), load('-DSYMBOLS'); "
        "[show(each) for each in (bare.twice, bare.alone, whole.twice, whole.alone, whole.late)]"
    )

    for line in printed[:2]:
        assert "uses state types (Seed), and offers none" in line and "NAME_type_id()" in line
    assert printed[2:4] == ["42 8", "XLA raised"]
    assert "initialize stage, which XLA does not run on the CPU" in printed[4]


def test_a_module_gives_stages_and_types_as_capsules_and_looking_at_it_calls_nothing(run):
    printed = run(
        "ops = load('-DMODULE'); inspect.getmembers(ops); print(ops.count(), ops.count(shape)); "
        "[show(each) for each in (ops.handler, ops.parts, ops.registrations['listed'], ops.twice)]; "
        "show(pickle.loads(pickle.dumps(ops.handler))); print(sorted(ops.handler()))"
    )

    assert printed == ["1 2", *["42 8"] * 5, "['execute', 'instantiate']"]
