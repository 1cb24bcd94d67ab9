"""What a process needs before it can load a library that was built with AddressSanitizer."""

from __future__ import annotations

import importlib.util
import os

from opkiln import _platform
from opkiln._base.errors import UnavailableError
from opkiln._toolchain.commands import command_for
from opkiln._toolchain.compiler import run_probe

# Python and the frameworks leak by design, mix their allocators, and define some names twice. A framework expects
# null for too much memory, and CUDA maps memory where the sanitizer would put a guard.
_OPTIONS = (
    "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:detect_odr_violation=0:"
    "detect_container_overflow=0:allocator_may_return_null=1:protect_shadow_gap=0"
)


def environment() -> dict[str, str]:
    """Returns the variables to set. The user's own options come later in each, and so win."""
    compiler = command_for("c++").require()

    def ask(*words: str) -> str:
        return run_probe([*compiler, *words], "/", os.environ)[0].strip()

    is_clang = "clang" in ask("--version")
    names = (
        [f"libclang_rt.asan-{_platform.machine()}.so", "libclang_rt.asan.so"] if is_clang else ["libasan.so"]
    )
    runtime = next(filter(os.path.isabs, (ask(f"-print-file-name={name}") for name in names)), None)
    if not runtime:
        raise UnavailableError(
            f"{compiler[0]} has no {names[0]}, which the sanitizers need. Install it "
            f"({'apt install libclang-rt-dev' if is_clang else 'dnf install libasan libubsan'})."
        )
    own = {
        # The sanitizer looks for C++'s `throw` when it starts, and Python has none.
        "LD_PRELOAD": f"{runtime}:libstdc++.so.6",
        "ASAN_OPTIONS": _OPTIONS,
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # The sanitizer stands between a library and `dlopen`, which then forgets that library's run path.
    for package, folder in (("torch", "lib"), ("paddle", "libs")):
        found = importlib.util.find_spec(package)
        if found and found.origin:
            own["LD_LIBRARY_PATH"] = _joined(
                own.get("LD_LIBRARY_PATH"), f"{os.path.dirname(found.origin)}/{folder}"
            )
    return {
        "OPKILN_SANITIZE": "1",
        **{name: _joined(value, os.environ.get(name)) for name, value in own.items()},
    }


def _joined(*parts: str | None) -> str:
    return ":".join(filter(None, parts))
