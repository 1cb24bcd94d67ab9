"""Python 3.14 without the GIL."""

import pytest

from tests.platforms import machines
from tests.platforms.guest import USE, Guest

pytestmark = pytest.mark.platforms
AT_ONCE = """
    import sys, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import jax, numpy as np
    import opkiln

    def at_once(work, count=16):
        barrier = threading.Barrier(count)
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda index: (barrier.wait(), work(index))[1], range(count)))

    {}
    assert not sys._is_gil_enabled()
    print("right")
"""


def run(project, code):
    script = project.write("main.py", AT_ONCE.format(code.strip()))
    return Guest(project, machines.free_threaded(), USE.parent / "package").run(script)


def test_one_build_and_one_run_of_each_hook_serve_all_threads(project):
    project.answer(7)
    code = """
    ext, runs = opkiln.Extension("answer", ["answer.c"], framework="ctypes"), []
    for round in range(50):
        ext = ext if round % 2 else opkiln.Extension("answer", ["answer.c"], framework="ctypes")
        def hook(ops, round=round):
            time.sleep(0.001)
            runs.append(round)
        hook.__qualname__ = f"hook{round}"
        def work(index):
            ext.on_load(hook)
            return ext.ops.answer(), runs.count(round)
        assert at_once(work) == [(7, 1)] * 16
    """

    assert run(project, code) == "right"
    assert project.compiled() == ["answer.c"]


def test_portable_calls_and_failures_do_not_mix(project):
    code = """
    from everywhere import norm

    def work(index):
        make = jax.numpy.asarray if index % 4 == 0 else np.asarray
        w = make(np.float32([index, 1]))
        for rows in [1, 2, 3000] * (10 if index % 4 == 0 else 300):
            x = make(np.ones((rows, 2), np.float32))
            assert norm.ops.scale(x, w).sum() == rows * (index + 1)
            assert norm.ops.positives([-w[1:], w[1:]], "+", 3).tolist() == [1]
            try:
                norm.ops.scale(x, w, None, -1.0 - index).tolist()
            except Exception as error:
                assert f"limit is {-1 - index} " in str(error)
            else:
                raise AssertionError
        return jax.grad(lambda w: norm.ops.scale(x, w).sum())(jax.numpy.asarray(w)).tolist()

    assert at_once(work) == [[3000, 3000]] * 16
    """

    assert run(project, code) == "right"


def test_a_module_that_needs_no_gil_leaves_it_off(project):
    project.write(
        "free.c",
        """
        #include <Python.h>
        static PyModuleDef_Slot slots[] = {{Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0, NULL}};
        static PyObject *answer(PyObject *self, PyObject *args) { return PyLong_FromLong(3); }
        static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "free", NULL, 0, methods, slots};
        PyMODINIT_FUNC PyInit_free(void) { return PyModuleDef_Init(&module); }
        """,
    )
    code = (
        'assert at_once(lambda _: opkiln.load("free", ["free.c"], framework="python").answer()) == [3] * 16'
    )

    assert run(project, code) == "right"
