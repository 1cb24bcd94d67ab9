"""Describes the precompiled header that would serve a C++ source of a build."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from opkiln._build import plan
from opkiln._build.headers.orders import Order
from opkiln._build.workshop import Workshop
from opkiln._cache import digest
from opkiln._toolchain import flags, launchers


def order_for(
    shop: Workshop, doors: Sequence[str], overlays: Sequence[str], extras: Mapping[str, Sequence[str]]
) -> Order | None:
    """None where a flag brings in a file, or is passed on by -X, and could change what the headers mean."""
    job, compiler, given = shop.job, shop.compilers["c++"], shop.flags["c++"]
    forces = flags.values_of(given, flags.FORCED_INCLUDE_OPTIONS)
    forces += [
        flag
        for before, flag in itertools.pairwise(given)
        if before.startswith("-X") and flag.startswith(("-D", "-U", "-I", "-W"))
    ]
    if (
        not doors
        or forces
        or launchers.may_distribute(compiler.launcher)
        or flags.named_files(given, shop.root)
    ):
        return None
    macros, kept, own = [], [], []
    for option, value in flags.split_options(given, ("-D", "-U", *flags.INCLUDE_OPTIONS)):
        if option in ("-D", "-U"):
            macros.append(option + value)
        elif option:
            own.append(job.request.path(value).rstrip("/"))
        elif not re.fullmatch(r"-w|-W[^,]*|-pedantic.*", value):
            kept.append(value)
    own += [job.request.path(folder) for listed in job.search_variables.values() for folder in listed]
    lean = [*overlays, *plan.fixed_include_dirs(job)]
    built_in = [folder for folder in compiler.include_dirs if folder not in (*own, *lean)]
    shown = {folder: name for folder, name in plan.shown_folders(job).items() if name == job.framework.name}
    environment = {name: job.environment[name] for name in ("recipe", "framework", "machine", "python")}
    return Order(
        identity=digest.of_value([shop.compiler_identity("c++"), environment]),
        words=list(compiler.words),
        family=compiler.family,
        flags=[
            *flags.as_system(lean),
            *plan.family_flags(compiler.family, "c++"),
            *plan.prefix_maps(shown),
            *kept,
        ],
        search=[*lean, *built_in],
        fixed=[*shop.fixed, *overlays],
        doors=list(doors),
        extras=list(dict.fromkeys(name for door in doors for name in extras.get(door, ()))),
        macros=macros,
    )
