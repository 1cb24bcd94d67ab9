"""`python -m ...worker CACHE SPEC...` makes precompiled headers with the time that others leave."""

from __future__ import annotations

import os
import sys
import time

from opkiln._base.errors import BuildError, is_repeatable
from opkiln._base.settings import read_settings
from opkiln._builder.runner import Runner
from opkiln._cache import pruning
from opkiln._cache.store import Store
from opkiln._fast_headers.pch import PchSpec, build
from opkiln._formats import PCH_SPECS


def main(folder: str, *names: str) -> None:
    os.nice(19)
    store, started = Store(folder), time.time()
    for name in names:
        if spec := store.read_note(name, PCH_SPECS):
            try:
                with Runner(verbose=False) as runner:
                    build(store, PchSpec(*spec), runner, wait=False)
            except BuildError as error:
                if is_repeatable(error):  # the flags are at fault, so later edits need not try again
                    store.write_note(name, "failed")
    pruning.keep_within(store, read_settings().cache_size, started)


if __name__ == "__main__":
    main(*sys.argv[1:])
