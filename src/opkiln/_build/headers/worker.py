"""`python -m ...worker CACHE ORDER...` makes precompiled headers with the time that others leave."""

from __future__ import annotations

import os
import sys
import time

from opkiln._build.headers.orders import Order, fill
from opkiln._build.runner import Runner
from opkiln._cache import upkeep
from opkiln._cache.store import Store
from opkiln._errors import BuildError, is_repeatable
from opkiln._settings import read_settings


def main(folder: str, *names: str) -> None:
    os.nice(19)
    store, started = Store(folder), time.time()
    for name in names:
        if order := store.read_note(name, "orders"):
            try:
                with Runner(verbose=False) as runner:
                    fill(store, Order(*order), runner, wait=False)
            except BuildError as error:
                if is_repeatable(error):  # the flags are at fault, so later edits need not try again
                    store.write_note(name, "failed")
    upkeep.keep_within(store, read_settings().cache_size, started)


if __name__ == "__main__":
    main(*sys.argv[1:])
