"""Links objects, and notes what the linker read and looked for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opkiln import _platform
from opkiln._base.log import warn_once
from opkiln._builder.context import BuildContext
from opkiln._cache import digest
from opkiln._cache.observe import Observer, merge
from opkiln._formats import Inputs
from opkiln._toolchain import flags

if TYPE_CHECKING:
    from opkiln._platform.cross import Platform


def link(context: BuildContext, objects: Sequence[str], output: str) -> Inputs | None:
    """Links the objects and returns what was read, or None if an input changed meanwhile."""
    target = context.target
    compiler, style = context.compilers[target.link_language], _platform.linker()
    if context.toolkit and (
        device_link := context.toolkit.device_link(context.compilers["cuda"], context.folder)
    ):
        linked = os.path.join(context.folder(), "device.o")
        outcome = context.run([*device_link, *objects, "-o", linked])
        if outcome.status:
            raise context.error("linking its device code", outcome)
        objects = [*objects, linked]
    words = context.plan.link_flags(objects)
    ours = set(objects)
    given = [word for word in (*compiler.argv[1:], *words) if word not in ours]
    named = flags.named_files(given, context.root)
    observer = context.observer(named)
    if target.platform:
        _link_for(target.platform, context, [*compiler.argv, *words], output, observer)
        observer.read(named)
        return None if observer.unsettled else observer.inputs
    argv = [*compiler.argv, *words, "-o", output, style.TRACE]
    verbose = context.run([*argv, style.VERBOSE])
    outcome = context.run(argv) if verbose.status or not os.path.exists(output) else verbose
    read = style.files_read(outcome.output, context.root)
    if outcome.status or not os.path.exists(output):
        messages = [line for line in outcome.output.splitlines() if not style.files_read(line, context.root)]
        from opkiln._audit import explain_link

        said = "\n".join(messages)
        raise context.error("linking", outcome._replace(output=said), explain_link(objects, read, said))
    scripts, misses = style.scripts_and_misses(verbose.output)
    links = context.toolkit.unlinked_libraries if context.toolkit else {}
    read = [
        links[os.path.basename(path)] if os.path.dirname(path) == context.plan.links else path
        for path in read
    ]
    observer.read([*read, *named, *map(target.request.path, scripts)])
    for missed in misses:
        folder, name = os.path.split(target.request.path(missed))
        observer.sought([folder], [name])
    if not target.request.style.links_framework and any(path.endswith("/crtfastmath.o") for path in read):
        warn_once(
            f"{target.request.name} is linked with -ffast-math or -Ofast, so importing it will flush subnormal "
            "numbers to zero in all other code too. Give that flag to the compiler alone."
        )
    style.fill_in_name(output, digest.of_file(output)[0])

    linker_words = flags.as_linker_gets(given, context.root)
    names = {os.path.basename(path) for path in read if path not in ours}
    for library in flags.values_of(linker_words, ["-l"]):
        names.update(style.file_names(library))
    declared = [*flags.values_of(linker_words, ["-L"]), *target.search_variables.get("LIBRARY_PATH", ())]
    observer.sought([*map(target.request.path, declared), *compiler.library_dirs], names)

    chosen = flags.values_of(linker_words, ["-fuse-ld="])
    linker = context.programs_as_inputs({}, compiler.tool(f"ld.{chosen[-1]}" if chosen else "ld"))
    return None if observer.unsettled else merge([observer.inputs, linker])


def _link_for(
    platform: Platform, context: BuildContext, argv: Sequence[str], output: str, observer: Observer
) -> None:
    """Links with zig. It does not tell what it read, so each file counts that a -l might stand for."""
    if (outcome := context.run([*argv, "-o", output])).status:
        raise context.error(f"linking for {platform.tag}", outcome)
    words = flags.as_linker_gets(argv[1:], context.root)
    folders = list(map(context.target.request.path, flags.values_of(words, ["-L"])))
    names = [name for library in flags.values_of(words, ["-l"]) for name in platform.file_names(library)]
    observer.read(list(filter(os.path.isfile, (f"{folder}/{name}" for folder in folders for name in names))))
    observer.sought(folders, names)
    if platform.is_linux():
        _platform.linker().fill_in_name(output, digest.of_file(output)[0])
