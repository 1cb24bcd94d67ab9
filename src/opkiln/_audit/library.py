"""Whether a shared library would load into this process, and if not, why."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES

from opkiln import _platform
from opkiln._audit import hazards, stability
from opkiln._audit.environment import GPU_HALF, Environment
from opkiln._audit.findings import AuditError, Finding, Report
from opkiln._audit.scope import Absence, Module, Scope, Unpacked
from opkiln._formats import version_numbers
from opkiln._platform.binary import BinaryError, BrokenBinaryError
from opkiln._platform.linux import search
from opkiln._platform.linux.elf import ElfFile, Import
from opkiln._target import find_framework

_CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas|cudnn|cufft|curand|cusolver|cusparse|cupti|nccl|nvrtc|nvJitLink)"
)
_CUDA_DRIVER = "libcuda.so.1"
_PYTHON_TAG = re.compile(r"\.((?:cpython|pypy)[^.]+)\.so$")
# With a library missing, these verdicts are guesses: the symbol may well be in that library.
_NEEDS_ALL_LIBRARIES = ("undefined", "removed", "not-linked", "cuda")


def require_library(path: str, label: str) -> ElfFile:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise AuditError(f"{label} is not a file. Name a shared library or a wheel.")
        file = ElfFile(path)
        if file.machine != _platform.machine():
            raise AuditError(
                f"{label} is built for {file.machine}, but this machine is {_platform.machine()}. "
                "Audit it on a machine of its kind."
            )
        if not file.is_library():
            raise AuditError(f"{label} is a program or an object file. Name a shared library or a wheel.")
    except OSError as error:
        raise AuditError(
            f"cannot read {label} ({error.strerror}). Name a shared library or a wheel."
        ) from None
    except BinaryError as error:
        raise unreadable(label, error) from None
    return file


def unreadable(label: str, error: BinaryError) -> AuditError:
    broken = isinstance(error, BrokenBinaryError)
    remedy = "Download or build it again." if broken else "Name a shared library or a wheel for this machine."
    return AuditError(f"{label} {error}. {remedy}")


def audit(path: str, environment: Environment, wheel: Unpacked | None = None) -> Report:
    """Reports whether the library would load once its frameworks are imported. Damage raises BinaryError."""
    scope = Scope(environment, wheel=wheel)
    modules = scope.load(path)
    used = [each for each in environment.frameworks if any(module.framework is each for module in modules)]
    everywhere, brought = scope.everywhere, []
    if used:
        # Their import comes first, and what it loads may not be what the library would find by itself.
        scope = Scope(environment, used, wheel)
        shared = [module for each in used for file in each.global_libraries for module in scope.load(file)]
        needed = [module.path for module in modules if module.framework]
        brought = [module for file in needed for module in scope.load(file)] + shared
        modules, everywhere = scope.load(path), scope.everywhere + shared
    problems = [*_other_python(modules[0]), *_problems(scope, modules, everywhere, brought, environment)]
    # A package may load its own libraries in order, by path, and then they need no run path.
    unsure = [finding for finding in problems if wheel and finding.case == "not-found.beside"]
    warnings = [*unsure, *hazards.second_runtimes(modules, brought), *hazards.run_paths(modules[0])]
    warnings += () if hazards.refuses_executable_stacks() else hazards.executable_stacks(modules)
    problems = [finding for finding in problems if finding not in unsure]
    abis = [
        found for each in used for found in stability.verdicts([modules[0].path], find_framework(each.name))
    ]
    return Report([modules[0].path], problems, warnings, [each.name for each in used], abis)


def after_failure(path: str, message: str, environment: Environment) -> list[Finding]:
    """Returns why a load failed in this process as it is now, with the findings that `message` names first."""
    scope = Scope(environment)
    modules = scope.load(path)
    if not modules or modules[0].loaded:  # the dynamic linker was content, and something later failed
        return []
    words = set(re.findall(r"[^\s:,`']+", message))
    findings = _problems(scope, modules, scope.everywhere, [], environment)
    if not any(words & {f.subject, *f.others} or f"/{os.path.basename(f.user)}" in message for f in findings):
        return []  # the message is about something else
    return sorted(findings, key=lambda finding: finding.subject not in words)


def gpu_half_of(name: str, environment: Environment) -> str:
    """Returns the title of the CPU-only framework whose GPU build would have this library, or ""."""
    if not (half := GPU_HALF.fullmatch(name)):
        return ""
    for framework in environment.frameworks:
        if f"{half[1]}.so" in map(os.path.basename, framework.libraries()) and framework.is_cpu_only():
            return framework.title
    return ""


def _problems(
    scope: Scope,
    modules: Sequence[Module],
    everywhere: Sequence[Module],
    brought: Sequence[Module],
    environment: Environment,
) -> list[Finding]:
    """Returns the missing libraries, versions and symbols that keep the first module from loading.

    What a framework's import has `brought` is known to bind, and has too many symbols to check idly.
    """
    root, visible = modules[0], list(dict.fromkeys([*modules, *everywhere]))
    fresh = [module for module in modules if module is root or not module.loaded]
    absences = [absence for absence in scope.absences if absence.user in fresh]
    findings = _absent_libraries(absences, environment)
    findings += hazards.executable_stacks(modules) if hazards.refuses_executable_stacks() else ()
    unbound: dict[str, tuple[Import, Module]] = {}
    for module in fresh:
        too_old = dict(_old_libraries(module))
        findings += too_old.values()
        if module is root or module not in brought:
            explained = {*too_old, *(absence.name for absence in absences if not absence.stand_in)}
            for item in _unbound(module, visible):
                if item.library not in explained:
                    unbound.setdefault(item.name, (item, module))
    if not unbound:
        return findings

    from opkiln._audit.symbols import Holder, judge

    missing = {}
    for name, (item, module) in unbound.items():
        if other := next((each for each in visible if item.version and each.file.exports(name)), None):
            findings.append(
                Finding("version.symbol", name, module.path, other.path, detail=item.version or "")
            )
        else:
            missing[name] = module.path
    holders = [Holder(module.file, module.path, module is root, module.framework) for module in modules]
    if any(not absence.stand_in for absence in absences):
        verdicts = judge(missing, holders, environment, None)
        return findings + [finding for finding in verdicts if finding.verdict not in _NEEDS_ALL_LIBRARIES]
    near = [
        search.expand(entry, root.path) for entry in ("$ORIGIN", *root.file.rpath(), *root.file.runpath())
    ]
    return findings + judge(missing, holders, environment, near)


def _unbound(module: Module, visible: Sequence[Module]) -> list[Import]:
    unbound = []
    files = [each.file for each in visible if each is not module]
    for item in module.file.imports():
        if item.weak:
            continue
        for position, file in enumerate(files):
            if file.exports(item.name, item.version):
                files.insert(0, files.pop(position))  # most symbols come from the same few files
                break
        else:
            unbound.append(item)
    bound_at_load = module.file.relocated({item.name for item in unbound}) if unbound else ()
    return [
        item
        for item in unbound
        if item.name in bound_at_load and (item.version or not search.is_global(item.name))
    ]


def _absent_libraries(absences: Sequence[Absence], environment: Environment) -> list[Finding]:
    findings = []
    first_of_each: dict[str, Absence] = {}
    for absence in absences:
        first_of_each.setdefault(absence.name, absence)
    distinct = list(first_of_each.values())
    halves = {
        absence.name: title for absence in distinct if (title := gpu_half_of(absence.name, environment))
    }
    if halves:
        # The CUDA libraries come with the framework's CUDA build, so they are the same finding.
        lacking = [
            a for a in distinct if a.name in halves or (_CUDA_LIBRARY.match(a.name) and not a.stand_in)
        ]
        first = next(absence for absence in lacking if absence.name in halves)
        others = tuple(absence.name for absence in lacking)
        findings.append(
            Finding("cuda", first.name, first.user.path, others=others, framework=halves[first.name])
        )
        distinct = [absence for absence in distinct if absence not in lacking]
    return findings + [_not_found(absence, environment) for absence in distinct]


def _not_found(absence: Absence, environment: Environment) -> Finding:
    name, stand_in = absence.name, absence.stand_in
    if stand_in:
        case = f"not-found.{absence.reason}"
    elif name == _CUDA_DRIVER:
        case = "not-found.driver"
    else:
        case = "not-found.cuda" if _CUDA_LIBRARY.match(name) else "not-found"
    stem = f"{name.partition('.so')[0]}.so."
    return Finding(
        case,
        name,
        absence.user.path,
        holder=stand_in.path if stand_in else "",
        others=absence.searched,
        detail=", ".join(other for other in environment.cache if other.startswith(stem) and other != name),
        framework=stand_in.framework.name if stand_in and stand_in.framework else "",
    )


def _old_libraries(module: Module) -> Iterator[tuple[str, Finding]]:
    lacking: dict[str, list[str]] = {}
    for library, version, weak in module.file.version_needs():
        offered = module.needs[library].file.versions() if library in module.needs else None
        if offered and not weak and version not in offered:  # a file with no versions at all is let pass
            lacking.setdefault(library, []).append(version)
    for library, versions in lacking.items():
        provider, wanted = module.needs[library], max(versions, key=version_numbers)
        family = wanted.rpartition("_")[0]
        offered = [version for version in provider.file.versions() if version.rpartition("_")[0] == family]
        newest = max(offered, key=version_numbers, default="")
        symbols = tuple(name for _, version, name in module.file.versioned_imports() if version in versions)
        circumstance = {"GLIBC": ".glibc", "GLIBCXX": ".libstdc++", "CXXABI": ".libstdc++"}.get(family, "")
        finding = Finding(f"version{circumstance}", wanted, module.path, provider.path, symbols[:3], newest)
        yield library, finding._replace(loaded=provider.loaded)


def _other_python(module: Module) -> list[Finding]:
    tag = _PYTHON_TAG.search(module.path)
    if not tag or tag[0] in EXTENSION_SUFFIXES:
        return []
    return [Finding("python", tag[1], module.path, detail=_platform.python_abi())]
