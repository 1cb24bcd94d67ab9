"""Links objects, and notes what the linker read and looked for."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from opkiln._build import depfile, plan
from opkiln._build.workshop import Workshop
from opkiln._cache import digest
from opkiln._cache.inputs import Inputs
from opkiln._cache.observe import merge
from opkiln._log import warn_once
from opkiln._toolchain import flags, nvcc


def link(shop: Workshop, objects: Sequence[str], output: str) -> Inputs | None:
    """None if an input changed under the linker."""
    job = shop.job
    compiler = shop.compilers[job.link_language]
    if (device_flags := shop.plan.device_link_flags()) is not None:
        linked = os.path.join(shop.folder(), "device.o")
        program, *arguments = shop.compilers["cuda"].words
        if shop.toolkit and "-dlto" in device_flags:
            program = nvcc.with_nvvm(shop.toolkit, shop.folder()) or program
        outcome = shop.run([program, *arguments, *device_flags, *objects, "-o", linked])
        if outcome.status:
            raise shop.error("linking its device code", outcome)
        objects = [*objects, linked]
    words = shop.plan.link_flags(objects)
    ours = set(objects)
    given = [word for word in (*compiler.words[1:], *words) if word not in ours]
    named = flags.named_files(given, shop.root)
    observer = shop.observer(named)
    argv = [*compiler.words, *words, "-o", output, "-Wl,--trace"]
    # GNU's linkers then also tell what they sought in vain, and the scripts that they included.
    verbose = shop.run([*argv, "-Wl,--verbose"])
    outcome = shop.run(argv) if verbose.status or not os.path.exists(output) else verbose
    read = depfile.parse_link_trace(outcome.output, shop.root)
    if outcome.status or not os.path.exists(output):
        messages = [
            line for line in outcome.output.splitlines() if not depfile.parse_link_trace(line, shop.root)
        ]
        from opkiln._audit import explain_link

        said = "\n".join(messages)
        raise shop.error("linking", outcome._replace(output=said), explain_link(objects, read, said))
    scripts = re.findall(r"(?m)^opened script file (.*)$", verbose.output)
    links = shop.toolkit.wheel_libraries if shop.toolkit else {}
    read = [
        links[os.path.basename(path)] if os.path.dirname(path) == shop.plan.links else path for path in read
    ]
    observer.read([*read, *named, *map(job.request.path, scripts)])
    for missed in dict.fromkeys(re.findall(r"(?m)[Aa]ttempt to open (.*) failed$", verbose.output)):
        folder, name = os.path.split(job.request.path(missed))
        observer.sought([folder], [name])
    if not job.request.links_framework and any(path.endswith("/crtfastmath.o") for path in read):
        warn_once(
            f"{job.request.name} is linked with -ffast-math or -Ofast, so importing it will flush subnormal "
            "numbers to zero in all other code too. Give that flag to the compiler alone."
        )
    _fill_in_soname(output)

    linker_words = flags.as_linker_gets(given, shop.root)
    names = {os.path.basename(path) for path in read if path not in ours}
    for library in flags.values_of(linker_words, ["-l"]):
        names |= {library[1:]} if library.startswith(":") else {f"lib{library}.so", f"lib{library}.a"}
    declared = [*flags.values_of(linker_words, ["-L"]), *job.search_variables.get("LIBRARY_PATH", ())]
    observer.sought([*map(job.request.path, declared), *compiler.library_dirs], names)

    chosen = flags.values_of(linker_words, ["-fuse-ld="])
    linker = shop.programs_as_inputs({}, compiler.tool(f"ld.{chosen[-1]}" if chosen else "ld"))
    return None if observer.unsettled else merge([observer.inputs, linker])


def _fill_in_soname(output: str) -> None:
    """A dependant asks for the library by this name, so two builds must never share one."""
    data = Path(output).read_bytes()
    blank, filled = (
        f"-{mark}.so\0".encode()
        for mark in (plan.SONAME_BLANK, digest.of_bytes(data)[: len(plan.SONAME_BLANK)])
    )
    if blank in data:
        Path(output).write_bytes(data.replace(blank, filled, 1))
