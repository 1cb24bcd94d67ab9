"""What a person sees: the `opkiln` logger and lines on stderr. Nothing here writes to stdout."""

from __future__ import annotations

import contextlib
import logging
import sys

from opkiln._base.forks import holding_forks

logger = logging.getLogger("opkiln")
_warned: set[str] = set()


def write(text: str) -> None:
    # A closed or full stderr must not fail a build, nor one that a signal handler finds in use.
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError), holding_forks():
        sys.stderr.write(text)
        sys.stderr.flush()


def say(message: str) -> None:
    write(f"opkiln: {message}\n")


def shows_info() -> bool:
    """Tells whether the logger's INFO lines reach stderr, as they do once Paddle is imported."""
    heard: logging.Logger | None = logger if logger.isEnabledFor(logging.INFO) else None
    while heard:
        for handler in heard.handlers:
            if getattr(handler, "stream", None) is sys.stderr and handler.level <= logging.INFO:
                return True
        heard = heard.parent if heard.propagate else None
    return False


def detail(message: str, verbose: bool) -> None:
    logger.debug("%s", message)
    if verbose:
        say(message)


def notice(message: str) -> None:
    """Tells of something that costs time, whether or not the logger is heard."""
    logger.info("%s", message)
    if not shows_info():
        say(message)


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logger.warning("opkiln: %s", message)
