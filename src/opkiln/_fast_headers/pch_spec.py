"""Describes the precompiled header that would serve a C++ source of a build."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from opkiln._builder import plan
from opkiln._builder.context import BuildContext
from opkiln._cache import digest
from opkiln._fast_headers.pch import PchSpec
from opkiln._toolchain import flags, launchers


def spec_for(
    context: BuildContext,
    umbrella_headers: Sequence[str],
    overlays: Sequence[str],
    extras: Mapping[str, Sequence[str]],
) -> PchSpec | None:
    """Returns the spec of a precompiled header of these umbrella headers, or None if none can serve.

    That is so where a flag brings in a file, or is passed on by -X, and could change what the headers mean.
    """
    target, compiler, given = context.target, context.compilers["c++"], context.flags["c++"]
    forces = flags.values_of(given, flags.FORCED_INCLUDE_OPTIONS)
    forces += [
        flag
        for before, flag in itertools.pairwise(given)
        if before.startswith("-X") and flag.startswith(("-D", "-U", "-I", "-W"))
    ]
    if (
        not umbrella_headers
        or forces
        or launchers.may_distribute(compiler.launcher)
        or flags.named_files(given, context.root)
    ):
        return None
    macros, kept, own = [], [], []
    for option, value in flags.split_options(given, ("-D", "-U", *flags.INCLUDE_OPTIONS)):
        if option in ("-D", "-U"):
            macros.append(option + value)
        elif option:
            own.append(target.request.path(value).rstrip("/"))
        elif not re.fullmatch(r"-w|-W[^,]*|-pedantic.*", value):
            kept.append(value)
    own += [target.request.path(folder) for listed in target.search_variables.values() for folder in listed]
    lean = [*overlays, *plan.fixed_include_dirs(target)]
    built_in = [folder for folder in compiler.include_dirs if folder not in (*own, *lean)]
    shown = {
        folder: name for folder, name in plan.shown_folders(target).items() if name == target.framework.name
    }
    environment = {name: target.environment[name] for name in ("recipe", "framework", "machine", "python")}
    return PchSpec(
        identity=digest.of_value([context.compiler_identity("c++"), environment]),
        argv=list(compiler.argv),
        family=compiler.family,
        flags=[
            *flags.as_system(lean),
            *plan.family_flags(compiler.family, "c++"),
            *plan.prefix_maps(shown),
            *kept,
        ],
        search=[*lean, *built_in],
        fixed=[*context.fixed, *overlays],
        umbrella_headers=list(umbrella_headers),
        extras=list(
            dict.fromkeys(
                name for umbrella_header in umbrella_headers for name in extras.get(umbrella_header, ())
            )
        ),
        macros=macros,
    )
