"""What an adapter supplies."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from opkiln._errors import UnavailableError
from opkiln._records import NamedTuple
from opkiln._spec.request import Request
from opkiln._variants import CUDA_FACT, Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary
    from opkiln._frameworks.recipe import HeaderRecipe


Formulas = dict[tuple[str, str], Callable[..., Any]]
"""The functions of `ext.shape` and `ext.vjp`, by that word and the operator's name."""


class Opened(NamedTuple):
    """A library that is in the process."""

    names: Collection[str]
    find: Callable[[str], Any]
    how_to_export: str
    """Told to a user who asks for a name that is not there."""
    module: ModuleType | None = None
    claims: Collection[str] = ()
    """What it registered for good, such as "the namespace 'fused'"."""
    activate: Callable[[Request, Formulas, object], None] | None = None
    """Called at each load, before the hooks, and when a formula is added. Raises LoadError."""


class Setting(Protocol):
    """What the loader offers to an adapter that opens a library."""

    def owner_of(self, claim: str) -> str | None:
        """Describes the extension of this process that has made a claim."""

    def recall(self) -> Any:
        """What `remember` was given for this very library, by any process; else None."""

    def remember(self, value: object) -> None: ...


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
        """Where the libraries are that importing the framework loads."""
        return []

    def global_libraries(self) -> list[str]:
        """Those that its import loads with RTLD_GLOBAL."""
        return []

    def compile_flags(self, request: Request, language: str) -> list[str]:
        return []

    def link_flags(self, request: Request) -> list[str]:
        return []

    def cuda_link_flags(self) -> list[str]:
        return []

    def lacks_cuda(self) -> str | None:
        """Why this installation cannot run CUDA operators."""
        return None

    def gpu_names(self) -> dict[str, str]:
        """Returns what its own builder means by each name such as "hopper"."""
        return {}

    def cmake_variables(self) -> dict[str, str]:
        return {}

    def header_recipe(self) -> HeaderRecipe | None:
        return None

    def inspect(self, binary: Binary) -> dict[str, Any]:
        """The record's `contents`."""
        return {}

    def prepare(self) -> None:
        """Imports the framework. A library has no run path to it, and binds to what this import loads."""

    def claims(self, library: Library) -> Collection[str]:
        """What opening `library` would change for the whole process, as far as can be foreseen."""
        return ()

    def open(self, library: Library, setting: Setting) -> Opened:
        """Raises LoadError, or the OSError or ImportError of the dynamic linker."""
        raise NotImplementedError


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
    """The `name = 'value'` lines of a version file, read without running it."""
    try:
        with open(path, encoding="utf-8") as file:
            lines = [line.partition("=") for line in file if line[0] != " "]
    except OSError as error:
        raise UnavailableError(
            f"cannot read {path} ({error.strerror}). Reinstall that package, or remove what shadows it."
        ) from None
    return {name.partition(":")[0].strip(): value.strip().strip("'\"") for name, _, value in lines}
