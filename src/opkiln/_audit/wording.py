"""The sentences for each finding."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from opkiln._audit import names
from opkiln._audit.findings import Finding, Stability
from opkiln._platform.linux.search import located


class Words(NamedTuple):
    summary: str
    evidence: tuple[str, ...]
    remedy: str


_HIDDEN = "defined, but hidden or local"
_UNDEFINED = "declared, and defined nowhere"
_NOT_FOUND = "a needed library is not found"
_ABI = "present under the other libstdc++ ABI"
_LINKAGE = "C linkage on one side and C++ on the other"
_CUDA = "a CUDA build on a CPU-only framework"
_TOO_OLD = "needs a newer library than the one loaded"
_HAS = "{brief} has {other}"
_SEARCHED = ("looked in {others}", "it is at {holder}", "this machine has {detail}")
_VERSION = ("{holder} {is_loaded}", "its newest version is {detail}", "needed for {other}")
_CUDA_REMEDY = "Install a CUDA build of {framework}, or use a build of this library without CUDA."
_REBUILD = "Build it against {framework}, or install the version that it was built for."
_INSTANTIATE = "Define the template in its header, or instantiate it for these arguments where it is defined."
_RUN_PATH_REMEDY = "Link with a run path that starts with $ORIGIN, or remove it (patchelf --remove-rpath)."

# A line of evidence is left out if a field in it is empty, and repeated for each {other}.
_WORDS = {
    "hidden": Words(
        _HIDDEN,
        ("{holder} defines it, and does not export it",),
        'Export it there: declare it with __attribute__((visibility("default"))), in a header that the defining '
        "source includes; it must not be static, or left out by a version script.",
    ),
    "hidden.local": Words(
        _HIDDEN,
        ("{holder} defines it for one source file only",),
        "Take `static` off the definition, or move it out of the unnamed namespace.",
    ),
    "hidden.framework": Words(
        _HIDDEN,
        ("{holder} defines it, and does not export it",),
        "No code outside {framework} can call it. Build against this version, call a public function in its place, "
        "or install a version that exports it. If the name is your own, add the source that defines it.",
    ),
    "hidden.reference": Words(
        _HIDDEN,
        ("{holder} defines it, but one side declares it hidden, so it cannot be used across libraries",),
        "Declare it with default visibility, outside any `#pragma GCC visibility push(hidden)`.",
    ),
    "hidden.declared": Words(
        _HIDDEN,
        ("{holder} defines it, and does not export it",),
        "Include the declaring header in the source that defines it, and check that no version script leaves it out.",
    ),
    "abi.old": Words(
        _ABI,
        (_HAS,),
        "It was compiled with -D_GLIBCXX_USE_CXX11_ABI=0, and the definition with 1. "
        "Compile both with the same value, or install a build made for {framework_or_holder}.",
    ),
    "abi.new": Words(
        _ABI,
        (_HAS,),
        "It was compiled with -D_GLIBCXX_USE_CXX11_ABI=1, and the definition with 0. "
        "Compile both with the same value, or install a build made for {framework_or_holder}.",
    ),
    "signature": Words(
        "present with another signature, so built for another version of that library",
        (_HAS,),
        "Build it with the headers that belong to {holder}, or install the version that it was built for.",
    ),
    "signature.framework": Words(
        "present with another signature, so built for another version of {framework}", (_HAS,), _REBUILD
    ),
    "signature.own": Words(
        "present with another signature",
        (_HAS,),
        "Make the declaration and the definition agree, or add the source that defines this overload.",
    ),
    "removed": Words(
        "not in {framework}, so built for another version of it",
        ("{brief} has the namespace {detail}, and nothing of this name",),
        _REBUILD + " If the name is your own, add the source that defines it.",
    ),
    "linkage.c": Words(
        _LINKAGE,
        ("{holder} has {other} with C linkage",),
        'Put extern "C" on the declaration that C++ code sees.',
    ),
    "linkage.c++": Words(
        _LINKAGE,
        ("{holder} has {other} with C++ linkage",),
        'Put extern "C" on the definition, or have its source include a header that declares it so.',
    ),
    "undefined": Words(
        _UNDEFINED,
        ("no library that it is linked to, and none found in this environment, exports it",),
        "Add the source that defines it to 'sources', or the library that has it to 'libraries'.",
    ),
    "undefined.class": Words(
        _UNDEFINED,
        ("the compiler puts this beside the first virtual function that the class does not define inline",),
        "Define every virtual function of the class, add the source that does, and compile that with RTTI.",
    ),
    "undefined.template": Words(_UNDEFINED, ("it is a template, and nothing instantiates it",), _INSTANTIATE),
    "undefined.instance": Words(
        _UNDEFINED, ("it is a template, of which {holder} has {other}",), _INSTANTIATE
    ),
    "undefined.declared": Words(
        _UNDEFINED,
        ("{holder} has no symbol for it, exported or not",),
        "Define it, add its source to the library, or take the declaration out.",
    ),
    "undefined.stripped": Words(
        "declared, and either hidden or defined nowhere",
        ("{holder} does not export it, and is stripped of its other symbols",),
        "Define it in a source that includes the declaring header, or take the declaration out.",
    ),
    "not-linked": Words(
        "in a library that was not linked",
        ("{holder} exports it",),
        "Link it: add {detail!r} to 'libraries', and {folder!r} to 'library_dirs' if the linker does not look there.",
    ),
    "not-linked.openmp": Words(
        "in a library that was not linked",
        ("it belongs to the OpenMP runtime",),
        "Set 'openmp' to true, which compiles and links with -fopenmp.",
    ),
    "not-linked.extension": Words(
        "in a library that was not linked",
        ("the extension {detail!r} exports it",),
        "Add that extension to 'depends'.",
    ),
    "hidden.extension": Words(
        _HIDDEN,
        ("the extension {detail!r} defines it, and does not export it",),
        "Declare it in one of that extension's 'public_headers', with its export macro.",
    ),
    "shadowed": Words(
        "in another copy of a library than the one in use",
        ("{holder} is in use, and lacks it", "{other} exports it"),
        "Remove one copy, or have the other found first: a process keeps the first library of each name.",
    ),
    "not-linked.order": Words(
        "in a static library that the linker had passed already",
        ("{holder} defines it",),
        "Name {holder} after the libraries that use it.",
    ),
    "version": Words(_TOO_OLD, _VERSION, "Install a newer {file}, or build against the one that is here."),
    "version.glibc": Words(
        _TOO_OLD,
        _VERSION,
        "glibc belongs to the system: build on this machine or an older one, or move to a newer system.",
    ),
    "version.libstdc++": Words(
        _TOO_OLD,
        _VERSION,
        "Install a newer libstdc++ (in conda: libstdcxx-ng), start Python with one in LD_PRELOAD, "
        "or build with an older compiler.",
    ),
    "version.symbol": Words(
        "present under another symbol version",
        ("{holder} has it, but not as {detail}",),
        "Build against this {file}, or install the one that it was built for.",
    ),
    "not-found": Words(
        _NOT_FOUND, _SEARCHED, "Install it, or start Python with its folder in LD_LIBRARY_PATH."
    ),
    "not-found.beside": Words(
        _NOT_FOUND, _SEARCHED, "Load that file first, or link with a run path to it (-Wl,-rpath,'$ORIGIN')."
    ),
    "not-found.framework": Words(
        _NOT_FOUND, _SEARCHED, "Import {framework} first, as framework={framework!r} in the declaration does."
    ),
    "not-found.late": Words(
        _NOT_FOUND, _SEARCHED, "Set LD_LIBRARY_PATH before Python starts: a later change is not seen."
    ),
    "not-found.elsewhere": Words(
        _NOT_FOUND, _SEARCHED, "Add {folder!r} to 'library_dirs', or start Python with it in LD_LIBRARY_PATH."
    ),
    "not-found.cuda": Words(
        _NOT_FOUND,
        _SEARCHED,
        "Install the CUDA libraries of that version, or use a build for the CUDA that is here.",
    ),
    "not-found.driver": Words(
        _NOT_FOUND, _SEARCHED, "It comes with NVIDIA's driver. Install that, or give the container the GPU."
    ),
    "not-found.link": Words(
        _NOT_FOUND,
        ("the linker does not see {holder}",),
        "To link that file, put {detail!r} in 'libraries' and {folder!r} in 'library_dirs'.",
    ),
    "cuda": Words(_CUDA, ("{framework} has no GPU libraries; missing are {others}",), _CUDA_REMEDY),
    "cuda.symbol": Words(_CUDA, ("{framework} has no GPU libraries",), _CUDA_REMEDY),
    "python": Words(
        "built for another Python", ("this one imports {detail}",), "Install or make a build for this Python."
    ),
    "platform": Words(
        "built for another platform", ("this one is {detail}",), "Install or make a wheel for this platform."
    ),
    "python.symbol": Words(
        "not in this Python, so built for another version of it",
        ("neither the interpreter nor its library exports it",),
        "Install or make a build for this Python.",
    ),
    "second-runtime.openmp": Words(
        "a second OpenMP runtime",
        ("{holder} is one", "{other} is another"),
        "Each starts its own threads and has its own thread count, and some abort on meeting another. "
        "Link dynamically to the one that is there already.",
    ),
    "second-runtime.cuda": Words(
        "a second CUDA runtime",
        ("{holder} is one", "{other} is another"),
        "Each keeps its own error state, and their versions may differ. "
        "Link dynamically (nvcc -cudart shared) to the one that is there already.",
    ),
    "executable-stack": Words(
        "an executable stack, which glibc refuses from 2.41 on",
        ("{holder} asks for one",),
        "Link it with -Wl,-z,noexecstack, or run `patchelf --clear-execstack` on it. The usual cause is assembly "
        "without a .note.GNU-stack section. A nested function of GNU C really needs one: rewrite that.",
    ),
    "run-path": Words(
        "a run path into a build folder", ("libraries there win over the installed ones",), _RUN_PATH_REMEDY
    ),
    "run-path.gone": Words(
        "a run path into a folder that this machine lacks",
        ("whoever makes that folder decides which libraries load",),
        _RUN_PATH_REMEDY,
    ),
    "run-path.relative": Words(
        "a run path from the working directory",
        ("what loads depends on where Python starts",),
        _RUN_PATH_REMEDY,
    ),
}


def _words_for(finding: Finding) -> Words:
    template = _WORDS[finding.case]
    fields = finding._asdict() | {
        "others": ", ".join(finding.others),
        "folder": os.path.dirname(finding.holder),
        "file": os.path.basename(finding.holder),
        "framework_or_holder": finding.framework or finding.holder,
        "brief": os.path.basename(finding.holder) if finding.framework else finding.holder,
        "is_loaded": "is loaded" if finding.loaded else "would be loaded",
    }
    evidence = []
    for line in template.evidence:
        if "{other}" in line:
            evidence += [line.format(**fields, other=names.readable(other)) for other in finding.others]
        elif all(value for name, value in fields.items() if f"{{{name}}}" in line):
            evidence.append(line.format(**fields))
    return Words(template.summary.format(**fields), tuple(evidence), template.remedy.format(**fields))


def as_data(finding: Finding) -> dict[str, object]:
    words = _words_for(finding)
    return {
        "verdict": finding.verdict,
        "subject": finding.subject,
        "name": names.readable(finding.subject),
        "user": finding.user,
        "holder": finding.holder or None,
        **words._asdict(),
    }


def lines(findings: Sequence[Finding], about: str = "", label: str = "") -> list[str]:
    """Words the findings, grouped by verdict and remedy. Each names its user, unless the text is `about` that."""
    groups: dict[tuple[str, str], list[str]] = {}
    for finding in findings:
        summary, evidence, remedy = _words_for(finding)
        user = "" if finding.user == about else f"  [{finding.user}]"
        group = groups.setdefault((summary, remedy), [])
        group += [f"  {names.readable(finding.subject)}{user}", *(f"    {line}" for line in evidence)]
    return [
        line
        for (summary, remedy), group in groups.items()
        for line in (
            f"{label}{summary}:" if label else f"{summary[0].upper()}{summary[1:]}:",
            *group,
            f"  {remedy}",
        )
    ]


def stability_lines(found: Stability, limit: int | None) -> list[str]:
    """Words whether a file keeps to the stable ABI, with up to `limit` symbols."""
    file, name, count = found.file, found.framework, len(found.symbols)
    if found.oldest:
        head = f"{file} uses only {name}'s stable ABI, and runs on {name} {found.oldest} and later"
        head += f"; older versions lack {count} symbol(s)" if count else ""
    else:
        head = f"{file} is tied to one version of {name} by {count} symbol(s)"
        head += f", used in {', '.join(found.sources)}" if found.sources else ""
    shown = sorted(map(names.readable, found.symbols[:limit]))
    return [head + ":" * bool(shown), *(f"  {symbol}" for symbol in shown)]


def appendix(findings: Sequence[Finding], limit: int, library: str = "") -> str:
    """Words up to `limit` findings for an exception. Every verdict gets a place before any gets a second."""
    firsts = {finding.case: finding for finding in reversed(findings)}.values()
    chosen = sorted(findings, key=lambda finding: finding not in firsts)[:limit]
    shown = lines(chosen, library and located(library))
    if len(findings) > limit:
        command = f" `opkiln audit {shlex.quote(library)}` lists them all." if library else ""
        shown.append(f"And {len(findings) - limit} more.{command}")
    return "".join(f"\n{line}" for line in shown)
