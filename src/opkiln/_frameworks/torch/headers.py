"""Which of torch's headers a source needs, judged by the names in it.

A name that is missing here fails to compile, and the source then gets torch's own headers. So these
tables matter for speed, and for the few names that would bind to something else without an error.
"""

from __future__ import annotations

import os

from opkiln._frameworks.recipe import HeaderRecipe, Overlay, SupportRecipe

_LEAN = os.path.join(os.path.dirname(__file__), "lean")
_KERNELS = (
    r"\b(at|torch)::(native|meta)\b|^(native|meta)::|^namespace (native|meta)$"
    r"|NativeFunctions|MetaBase|TensorIterator|GRAIN_SIZE|^TORCH_(META|IMPL|PRECOMPUTE)_"
)
_TORCHSCRIPT = (
    r"\bjit\b|torch::(save|load|pickle_\w+|OrderedDict|IMethod)$|^namespace torch$|c10d|\bdynamo::"
    r"|^(at|c10)::(aten|attr|prim)::|^FORALL_|^C10_\w+_TLS_"
)
_FRONTEND = (
    r"(^|::)(nn|optim|serialize|enumtype|python|profiler)::|torch::(nn|optim|data|serialize|python|profiler)\b"
    r"|^data::|^TORCH_(ARG|MODULE|ENUM|OPTIONS)|ExpandingArray"
)
_AUTOGRAD = r"\bautograd\b|AutogradContext|ThreadLocalState"
_PYBIND = r"^py\b|pybind|PYBIND|^THP|TH_ERRORS|python_error"
_EXCEPTIONS = r"wrap_pybind_function|TH_ERRORS|^CATCH_\w+_ERRORS|python_error|^THP|torch::\w+Error$|PyWarning"
_API_UMBRELLAS = ("torch/all.h", "torch/extension.h", "torch/torch.h")
_PYTHON_UMBRELLAS = ("torch/python.h", "torch/extension.h", "torch/torch.h")

# These run when a module is imported or an error is raised, or pybind11 keeps them out of line itself.
_PYBIND_SUPPORT = SupportRecipe(
    library="pybind11",
    entry="pybind11.h",
    functions=(
        (
            "pybind11.h",
            (
                "initialize_generic",
                "destruct",
                "add_object",
                "get_cached_module",
                "cache_completed_module",
                "cached_create_module",
                "error_already_set::what",
            ),
        ),
        ("pytypes.h", ("error_string", "raise_from", "throw_gilstate_error")),
        ("detail/internals.h", ("get_internals", "ensure_internals")),
        ("detail/function_record_pyobject.h", ("get_function_record_PyTypeObject",)),
        ("detail/type_caster_base.h", ("all_type_info_populate",)),
        ("detail/typeid.h", ("clean_type_id",)),
    ),
    umbrella_header="torch/extension.h",
    used_by=f"{_PYBIND}|{_EXCEPTIONS}|{_TORCHSCRIPT}|{_FRONTEND}",
    configured_by=r"(?!\w*_H(PP)?_*$)(_|Py|PY|NDEBUG$|TORCH_API_|[a-z])",
    tested_versions=(
        "detail/common.h",
        r"#define PYBIND11_VERSION_MAJOR 3\s+#define PYBIND11_VERSION_MINOR [01]\s",
    ),
)

RECIPE = HeaderRecipe(
    overlays=(
        Overlay(f"{_LEAN}/aten", unless=_KERNELS),
        Overlay(
            f"{_LEAN}/api",
            unless=f"{_TORCHSCRIPT}|{_FRONTEND}",
            umbrella_headers=_API_UMBRELLAS,
            extras={
                _AUTOGRAD: ("torch/autograd.h",),
                # Its other names, such as torch::NoGradGuard, are those of `at`, which `torch` uses.
                "equal_if_defined": ("torch/utils.h",),
                "RegisterOperators": ("ATen/core/op_registration/op_registration.h",),
                "set_printoption": ("torch/print.h",),
                **{
                    rf"(^|::){name}::|torch::{name}$": (f"torch/{name}.h",)
                    for name in ("fft", "mps", "nested", "special", "xpu")
                },
            },
        ),
        Overlay(
            f"{_LEAN}/api",
            unless=f"{_TORCHSCRIPT}|{_FRONTEND}",
            umbrella_headers=_PYTHON_UMBRELLAS,
            extras={
                _PYBIND: ("torch/csrc/utils/pybind.h",),
                "^_?Py[A-Z_]": ("torch/csrc/utils/pythoncapi_compat.h",),
                _EXCEPTIONS: ("torch/csrc/Exceptions.h",),
                "^THP": (
                    "torch/csrc/autograd/python_variable.h",
                    "torch/csrc/utils/python_numbers.h",
                    "torch/csrc/utils/python_tuples.h",
                ),
            },
        ),
        Overlay(
            f"{_LEAN}/script",
            unless=_TORCHSCRIPT,
            umbrella_headers=("torch/script.h",),
            extras={_AUTOGRAD: ("torch/csrc/autograd/custom_function.h",)},
        ),
    ),
    umbrella_headers={
        "torch/torch.h": "torch/extension.h",
        **{
            umbrella_header: umbrella_header
            for umbrella_header in (
                "torch/extension.h",
                "torch/all.h",
                "torch/script.h",
                "torch/types.h",
                "ATen/ATen.h",
            )
        },
    },
    namespaces=("torch", "at", "c10", "std"),
    doubtful_macros=(
        r"(?!TORCH_(VERSION|CHECK$|EXTENSION_NAME)|AT_PARALLEL_|PY_(M\w+_)?VERSION|Py_(LIMITED|GIL|DEBUG))"
        r"_?(TORCH_|C10_|AT_|ATEN_|CAFFE2_|FMT_|Py|PY|THP|IS_PYBIND|(TC_)?FORALL_|CATCH_|(END_)?HANDLE_TH"
        r"|STRONG_|ROLLBEAR_|FORWARD_HAS_|DEFINE_(KEY|SYMBOL|TOKEN|UNCASTABLE)$|(ADD|\w*CAST\w*)_CASE$"
        r"|(SOFT_ASSERT|COLLECT_AS_BYTES|CREATE_ACCESSOR|ERROR_UNSUPPORTED_CAST|NO_OP_VISIT|ON_FETCH_FN)$)"
    ),
    usual_source="#include <torch/extension.h>\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}\n",
    support=_PYBIND_SUPPORT,
    # Each starts with plain text, which is found far faster than a boundary.
    named_by=(
        *("torch", "TORCH", "ATen", "c10", "C10_", "pybind", "PYBIND", "THP", r"namespace +at\b", "Py[A-Z_]"),
        *(
            rf"{word}(?<!\w{word})"
            for word in ("AT_", "at::", "py::", "native::", "nn::", "jit::", "autograd::")
        ),
    ),
)
