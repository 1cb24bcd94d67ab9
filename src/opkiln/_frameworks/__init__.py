"""What a framework supplies.

Each has a package here. Its `Adapter` is for build time, and never imports the framework. Its `runtime` module
opens a library.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from opkiln._base.errors import UnavailableError
from opkiln._base.namedtuple import NamedTuple
from opkiln._formats import CUDA_FACT, Library
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary, Stability


Callbacks = dict[tuple[str, str], Any]
"""The functions of `ext.shape`, `ext.vjp` and `ext.jvp`, and a vjp's `saves`, by that word and the operator's name."""


class Registration(Protocol):
    """Claims that the framework may be able to take back, for the next build of their extension."""

    path: str

    def obstacle(self) -> str | None:
        """Returns why they cannot be taken back, or None if they can."""

    def watching_hook(self) -> AbstractContextManager[None]:
        """Is around each hook, whose registrations are taken back too."""


class Opened(NamedTuple):
    """A library that is in the process."""

    names: Collection[str]
    find: Callable[[str], Any]
    how_to_export: str
    """Told to a user who asks for a name that is not there."""
    module: ModuleType | None = None
    claims: Collection[str] = ()
    """What it registered for good, such as "the namespace 'fused'"."""
    activate: Callable[[Request, Callbacks, object], None] | None = None
    """Called at each load, before the hooks, and when a callback is added. Raises LoadError."""
    registration: Registration | None = None


class LoadContext(Protocol):
    """What the loader offers to an adapter that opens a library."""

    earlier: Registration | None
    """That of the build which this one is to replace."""
    is_same_declaration: bool
    """Whether only the code of that build differs."""

    def owner_of(self, claim: str) -> str | None:
        """Describes the extension of this process that has made a claim."""

    def recall(self) -> Any:
        """Returns what `remember` was given for this very library, by any process; else None."""

    def remember(self, value: object) -> None: ...

    def abort_message(
        self, prepare: Callable[[Any], None] | None = None, state: object = None, must_load: bool = False
    ) -> str | None:
        """Loads the library in a new process, after `prepare(state)`. Returns what that said, if it aborted.

        With `must_load`, any other failure raises OSError.
        """


class Runtime(Protocol):
    """A framework's `runtime` module. Importing it imports the framework, to whose libraries ours bind."""

    def claims(self, library: Library) -> Collection[str]:
        """Returns what opening `library` would change for the whole process, as far as can be foreseen."""

    def open_library(self, library: Library, context: LoadContext) -> Opened:
        """Loads the library. Raises LoadError, or the OSError or ImportError of the dynamic linker."""


class Framework:
    """An installed framework. The defaults suit a plain C library."""

    name: str
    folder: str | None = None
    """Its files count as `identity`, not one by one."""
    facts: Mapping[str, str] = {}
    """A library loads only where these are equal."""
    identity: Sequence[object] = ()
    """Part of the build key."""
    distribution: str | None = None
    """What pip calls it."""
    uses_python = False
    gpu_vendor: str | None = None
    """Whose GPUs this installation drives, where that leaves no choice."""
    cuda_version: str | None = None
    """That of the framework's own build, which the toolkit's major version must match."""
    cuda_archs_variable = "TORCH_CUDA_ARCH_LIST"
    """Where its own builder reads GPU architectures. torch's variable comes second for every framework."""
    links_cuda = False
    """Whether a CUDA library links to the framework's CUDA parts, and so shares its CUDA runtime."""
    compile_memory = 2**29
    """Bytes that one compile is expected to need."""

    threads_source: str | None = None
    """C++ that gives a library's OpenMP runtime, where that is not the framework's, the framework's thread count."""

    def _note_cuda(self, version: str) -> None:
        self.cuda_version, self.facts = version, {**self.facts, CUDA_FACT: version.partition(".")[0]}

    def include_dirs(self) -> list[str]:
        return []

    def library_dirs(self) -> list[str]:
        """Returns the folders of the libraries that importing the framework loads."""
        return []

    def global_libraries(self) -> list[str]:
        """Returns the libraries that importing the framework loads with RTLD_GLOBAL."""
        return []

    def compile_flags(self, request: Request, language: str, with_gpu: bool) -> list[str]:
        return []

    def link_flags(self, request: Request) -> list[str]:
        return []

    def cuda_link_flags(self) -> list[str]:
        return []

    def lacks_cuda(self) -> str | None:
        """Returns why this installation cannot run CUDA operators, or None if it can."""
        return None

    def gpu_names(self) -> dict[str, str]:
        """Returns what its own builder means by each name such as "hopper"."""
        return {}

    def cmake_variables(self) -> dict[str, str]:
        return {}

    def inspect(self, binary: Binary) -> dict[str, Any]:
        """Returns what the runtime must know of a library, which becomes its record's `contents`."""
        return {}

    def stability(self, imports: Collection[str]) -> Stability | None:
        """Judges a library's unversioned imports. None: the framework has no stable ABI, or is not called."""
        return None

    def runtime(self) -> Runtime:
        return importlib.import_module(f"{type(self).__module__}.runtime")


def package_folder(package: str, distribution: str) -> str:
    module = sys.modules.get(package)
    origin = getattr(module, "__file__", None)
    if origin is None:
        spec = importlib.util.find_spec(package)
        origin = spec and spec.origin
    if not origin:
        raise UnavailableError(
            f"{package} is not installed for {sys.executable}. Install it: pip install {distribution}"
        )
    return os.path.dirname(os.path.abspath(origin))


def assignments_in(path: str) -> dict[str, str]:
    """Reads the `name = 'value'` lines of a version file, without running it."""
    try:
        with open(path, encoding="utf-8") as file:
            lines = [line.partition("=") for line in file if line[0] != " "]
    except OSError as error:
        raise UnavailableError(
            f"cannot read {path} ({error.strerror}). Reinstall that package, or remove what shadows it."
        ) from None
    return {name.partition(":")[0].strip(): value.strip().strip("'\"") for name, _, value in lines}


def is_in_distributed_job() -> bool:
    """Tells whether a framework of this process has joined a group of processes."""
    modules = (sys.modules.get(f"{name}.distributed") for name in ("torch", "jax", "paddle"))
    return any(getattr(module, "is_initialized", bool)() for module in modules)
