"""Sets up the native entry of include/opkiln/detail/numpy.h, which spares a plain call all Python code."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p, py_object
from typing import Any

import numpy as np

from opkiln import _platform
from opkiln._base.errors import OpkilnError
from opkiln._portable import abi
from opkiln._portable.bindings import direct
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.steps import Steps, words_of

_FUNCTIONS = (
    "PyObject_Vectorcall", "PyTuple_GetItem", "PyTuple_New", "PyTuple_SetItem", "PyLong_FromLongLong",
    "PyLong_AsLongLongAndOverflow", "PyFloat_AsDouble", "Py_IncRef", "Py_DecRef", "PyEval_SaveThread",
    "PyEval_RestoreThread", "PyErr_Format",
)  # fmt: skip
_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Binding(ctypes.Structure):
    _fields_ = (
        ("objects", py_object * 9),
        ("functions", c_void_p * len(_FUNCTIONS)),
        ("header", c_int64),
        ("count", c_int64),
        ("kernels", POINTER(c_void_p)),
        ("dtypes", POINTER(py_object)),
        ("steps", POINTER(c_int64)),
        ("returned_count", c_int64),
        ("returned", POINTER(c_int64)),
        ("cores", c_int64),
        ("getenv", c_void_p),
        ("atol", c_void_p),
    )


class _Method(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _Address(int):
    """That of a binding. The function that gets it keeps it, and so all that the binding points to."""

    kept: object


def native_function(operator: Operator, library: direct.Arrays, in_python: Bound) -> Bound | None:
    """Returns the operator as a built-in function, or None if no call of it could be a plain one."""
    schema = operator.schema
    is_plain = not schema.bounded and not any(p.is_list or p.kind is str for p in schema.inputs)
    kernels = [k for k in schema.kernels.all if k.device == "cpu" and all(map(library.can_hold, k.dtypes))]
    if not (is_plain and kernels and schema.first.numpy_call) or schema.options or operator.shapes.function:
        return None
    dtypes = [np.dtype(dtype) for kernel in kernels for dtype in kernel.dtypes]
    returned = [parameter.position for parameter in schema.public]
    binding = abi.sized(Binding, schema.first.layout.numpy_binding)(
        objects=(np.ndarray, float, int, True, False, None, np.empty, in_python, OpkilnError),
        functions=tuple(ctypes.cast(ctypes.pythonapi[name], c_void_p) for name in _FUNCTIONS),
        header=object.__basicsize__,
        count=len(kernels),
        kernels=_array(c_void_p, [kernel.address for kernel in kernels]),
        dtypes=_array(py_object, dtypes),
        steps=words_of(Steps(operator.shapes).of_call()),
        returned_count=len(returned),
        returned=_array(c_int64, returned),
        cores=direct.cores(),
        getenv=ctypes.cast(_platform.loader().c_library().getenv, c_void_p),
        atol=ctypes.cast(_platform.loader().c_library().atol, c_void_p),
    )
    method, address = (
        _Method(schema.name.encode(), schema.first.numpy_call, _METH_FASTCALL),
        _Address(ctypes.addressof(binding)),
    )
    address.kept = (binding, in_python, dtypes)
    _methods.append(method)
    function: Bound = _new_function(ctypes.addressof(method), address, None)
    return function


# A function reads its description until its very end, after it has let go of all else.
_methods: list[_Method] = []


def _array(kind: Any, items: list[Any]) -> Any:
    return (kind * len(items))(*items)
