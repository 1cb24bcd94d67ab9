"""What a GPU vendor supplies. Fields, records and the language of GPU sources keep CUDA's name for all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from opkiln._formats import CudaRecord
from opkiln._spec.request import Request
from opkiln._toolchain.commands import Command
from opkiln._toolchain.compiler import Compiler


class GpuFramework(Protocol):
    """What a vendor is told of a framework. `_frameworks.Framework` describes each."""

    name: str
    gpu_vendor: str | None
    cuda_version: str | None
    cuda_archs_variable: str
    links_cuda: bool

    def lacks_cuda(self) -> str | None: ...
    def gpu_names(self) -> dict[str, str]: ...


class Vendor(Protocol):
    """A package meets this. None of it starts a process."""

    def select(self, request: Request, framework: GpuFramework) -> Selection:
        """Chooses a compiler and architectures. Raises UnavailableError if the framework cannot run their code."""

    def visible_gpus(self) -> Gpus: ...
    def codes_in(self, path: str) -> list[str]:
        """Returns the architectures for which a binary has code."""

    def shared_runtime(self) -> str | None:
        """Returns the path of a runtime that a framework brings, and that must be the only one in the process."""

    def runtime_library(self, name: str, built: CudaRecord) -> str | None:
        """Returns the path of one of the vendor's libraries that the dynamic linker does not find."""

    def remedy(self, message: str, has_toolkit: bool) -> str | None:
        """Returns advice on a compiler's error."""

    def report(self) -> Iterator[tuple[str, str, str]]:
        """Yields the name, state and detail of each row for `opkiln doctor`."""


class Gpus(Protocol):
    """The GPUs of a machine, as they were measured. It is false if there are none."""

    def incompatibilities(self, built: CudaRecord, every_gpu: bool) -> list[str]: ...
    def rank(self, built: CudaRecord) -> int: ...
    def served_by(self, built: CudaRecord) -> list[str]:
        """Returns those of a library's architectures that run on one of these GPUs."""


class Selection(Protocol):
    """The compiler and the architectures that a target would use."""

    command: Command
    home: str | None
    listed: tuple[str, ...]
    """The architectures that were asked for. Empty if any will do that serve the visible GPUs."""
    chosen_by_flags: bool

    def native_identity(self) -> list[str]:
        """Returns what the key of each object must hold besides its flags, such as this machine's GPUs."""

    def revisions(self) -> list[str]:
        """Names each change to the recipe that concerns this build; see `_target/key.py`."""

    def wanted_gpus(self) -> list[object]:
        """Returns a value that is equal on two machines that would build for the same GPUs."""

    def require_architectures(self) -> None:
        """Runs the compiler, and raises if it lacks an architecture that is listed."""

    def toolkit(
        self, host: str, paths: Sequence[str], environment: Mapping[str, str], has_device_code: bool
    ) -> Toolkit:
        """Runs the compiler to learn what it is. `paths` will be in its commands."""


class StepRunner(Protocol):
    """Runs the steps of one source in the build's pool. A step that fails raises, and the vendor lets that pass."""

    variables: Mapping[str, str]
    """What the steps need in their environment."""
    trap: str
    """A C++ statement. If an object has it, a slice has lacked something."""

    def folder(self) -> str: ...
    def attempt(self, argv: Sequence[str], writes: Sequence[str]) -> Any:
        """Runs a command that may fail, and returns its `status` and `output`."""

    def run(self, argv: Sequence[str], writes: Sequence[str]) -> None: ...
    def run_cached(self, argv: Sequence[str], reads: Sequence[str], writes: Sequence[str]) -> None: ...
    def together(self, *works: Callable[[], Any]) -> list[Any]: ...
    def preprocess(self, argv: Sequence[str], text: str) -> None: ...
    def slice(self, text: str, for_device: bool, implied: Sequence[str]) -> list[str] | None:
        """Slices a file in place, and returns the names that the host must keep for it; None if it stays whole."""

    def require_complete(self, code: str) -> None:
        """Fails like a step if this file of the GPU's code needs something that a slice lacks."""

    def compile_generated(self, argv: Sequence[str], source: str, includes: Sequence[str]) -> Sequence[str]:
        """Returns the objects of C++ that earlier steps have written."""

    def compile_side(
        self, argv: Sequence[str], action: Sequence[str], for_device: bool, implied: Sequence[str]
    ) -> Sequence[str]:
        """Returns what clang makes of the source for the host, or for one GPU."""


class Toolkit(Protocol):
    """Spells the GPU compiler's commands for one build. `compiler` and `flags` are its own."""

    language: str
    """The value of -x for a GPU source."""
    version: str
    include_dirs: Sequence[str]
    library_dirs: Sequence[str]
    system_dirs: Sequence[str]
    """Their files leave with the compiler."""
    unlinked_libraries: Mapping[str, str]
    """Those that -l cannot find: the name that it looks for, and the path."""
    needs_steps: bool
    """Whether no one command compiles a source as the user has asked."""

    def generated_headers(self, defines: Sequence[str]) -> dict[str, str]: ...
    def default_flags(self, defaults: Sequence[str], includes: Sequence[str]) -> list[str]: ...
    def own_flags(
        self, defines: Sequence[str], includes: Sequence[str], host: Sequence[str], generated: str | None
    ) -> list[str]: ...
    def source_flags(self, includes: Sequence[str], host: Sequence[str]) -> list[str]: ...
    def compiler(
        self, cxx: Compiler, flags: Sequence[str], may_replace_cxx: bool, probe: Callable[[Command], Compiler]
    ) -> Compiler: ...
    def flags_of_source(self, compiler: Compiler, source: str) -> list[str]:
        """Returns the flags that depend on a source's name, which is the same in any folder."""

    def compile_in_steps(
        self, steps: StepRunner, argv: Sequence[str], source: str, name: str
    ) -> Sequence[str] | None:
        """Returns a source's objects, or None if `argv` must run as it is. `name` is the same in any folder."""

    def architecture_count(self, flags: Sequence[str]) -> int: ...
    def own_threads(self, compiler: Compiler, flags: Sequence[str]) -> int | None:
        """Returns how many compiles at once the user's flags ask of one command; None if they do not say."""

    def thread_flags(self, threads: int) -> list[str]: ...
    def device_link(self, compiler: Compiler, new_folder: Callable[[], str]) -> list[str] | None:
        """Returns the command that links device code, without its files; None if there is no such step."""

    def runtime_flags(self, framework_flags: Sequence[str] | None) -> list[str]:
        """Returns the libraries to link. With `framework_flags`, the framework's runtime is shared."""

    def editor_flags(self, flags: Sequence[str]) -> list[str]:
        """Returns the flags with which clangd reads a GPU source."""


@runtime_checkable
class CMakeToolkit(Toolkit, Protocol):
    """A toolkit that can be handed to a CMake project. A vendor without one refuses those in `select`."""

    def cmake_variables(self, compiler: Compiler, flags: Sequence[str]) -> dict[str, str]: ...
    def cmake_environment(
        self, own: Sequence[str], host: Sequence[str], library_dirs: Sequence[str]
    ) -> dict[str, str]: ...
