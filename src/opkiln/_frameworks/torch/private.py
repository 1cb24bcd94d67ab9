"""Every private Python name of torch that opkiln uses. Each is an attribute here, found at its first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from opkiln._base.errors import UnavailableError

NAMES = {
    "add_batch_axis": "_C._functorch._add_batch_dim",
    "after_autograd_keys": "_C._after_autograd_keyset",
    "after_view_keys": "_C._after_ADInplaceOrView_keyset",
    "all_operator_names": "_C._dispatch_get_all_op_names",
    "allow_single_level_functions": "_C._functorch.set_single_level_autograd_function_allowed",
    "any_requires_grad": "_C._any_requires_grad",
    "are_single_level_functions_allowed": "_C._functorch.get_single_level_autograd_function_allowed",
    "are_transforms_active": "_C._are_functorch_transforms_active",
    "below_autograd": "_C._AutoDispatchBelowAutograd",
    "below_views": "_C._AutoDispatchBelowADInplaceOrView",
    "check": "_check",
    "count_dispatch_modes": "_C._len_torch_dispatch_stack",
    "current_level": "_C._functorch.current_level",
    "destroy_library": "library.Library._destroy",
    "dispatch_library": "_C._dispatch_library",
    "forget_packets": "library._clear_torch_ops_cache",
    "has_function_mode": "_C._is_torch_function_mode_enabled",
    "increment_version": "_C._increment_version",
    "is_any_autocast_on": "_C._is_any_autocast_enabled",
    "is_old_batch": "_C._functorch.is_legacy_batchedtensor",
    "is_profiling": "autograd._profiler_enabled",
    "is_tracing": "_C._is_tracing",
    "kept_libraries": "library._keep_alive",
    "python_kernels": "library._impls",
    "register_fake": "library.Library._register_fake",
    "schemas_of": "_C._jit_get_schemas_for_operator",
    "set_forward_mode": "autograd.forward_ad._set_fwd_grad_enabled",
    "SingleLevelFunction": "autograd.function._SingleLevelFunction",
    "tensor_functions": "_C._VariableFunctions",
    "TracingContext": "_guards.TracingContext",
    "unwrap_batched": "_C._functorch._unwrap_batched",
    "without_keys": "_C._ExcludeDispatchKeyGuard",
}
INDUCTOR_CONFIG = "torch._inductor.config"
"""The module that lists the functions whose compiled code may be cached on disk."""


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        return globals().setdefault(name, functools.reduce(getattr, NAMES[name].split("."), torch))
    except AttributeError:
        raise UnavailableError(
            f"torch {torch.__version__} has no torch.{NAMES[name]}. Upgrade opkiln."
        ) from None


def is_in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def watch_test() -> Callable[[], bool]:
    """Returns a function that tells whether a transform, a mode, a tracer or the profiler would see a call."""
    names = (
        "count_dispatch_modes",
        "has_function_mode",
        "are_transforms_active",
        "is_tracing",
        "is_profiling",
    )
    dispatch_modes, function_mode, transforms, tracing, profiling = map(__getattr__, names)
    forward_ad = torch.autograd.forward_ad
    return lambda: (
        dispatch_modes()
        or function_mode()
        or transforms()
        or tracing()
        or profiling()
        or forward_ad._current_level >= 0
    )


def builtin_of(overload: Any) -> Any:
    """Returns the function that an overload calls."""
    return overload._op


def call_backward_directly(function: Any) -> None:
    """Spares an autograd function the Python code that looks up its `backward` in each pass."""
    function._backward_cls.apply = function.backward


def disconnect(overload: Any, refuse: Any) -> None:
    """Has an overload, and the packet that it is in, call `refuse` in place of the dispatcher."""
    overload._op = overload._op_dk = overload.overloadpacket._op = refuse
    vars(overload).pop("_handle", None)
    # Inductor fills in a call's defaults from this, which knows an operator by its name alone.
    torch.fx.operator_schemas._SCHEMA_TO_SIGNATURE_CACHE.pop(
        (overload._schema.name, overload._schema.overload_name), None
    )


def has_kernel(library: Any, start: str) -> bool:
    """Tells whether a library of Python's has a kernel whose "namespace/operator/key" starts so."""
    return library.m is not None and any(name.startswith(start) for name in library._op_impls)


def allow_overriding(library: Any) -> None:
    """Has torch.library take other kernels for the keys that a library has given kernels so far."""
    __getattr__("python_kernels").difference_update(library._op_impls)
