"""Says why a library does not link or load, without running any of its code. Nothing here prints."""

from __future__ import annotations

from collections.abc import Sequence

_SHOWN_IN_AN_EXCEPTION = 8


def explain_load(path: str, message: str) -> str:
    """Returns a diagnosis to append to the dynamic linker's `message`: "", or lines that each follow a newline."""
    try:
        from opkiln._audit import library, wording
        from opkiln._audit.environment import Environment

        with Environment() as environment:
            findings = library.after_failure(path, message, environment)
        return wording.appendix(findings, _SHOWN_IN_AN_EXCEPTION, path)
    except Exception:  # a failed diagnosis must not hide the error that it is about
        return ""


def undefined_in(path: str) -> str:
    """Returns a diagnosis of the symbols that a library lacks on any machine, in the same form."""
    from opkiln._audit import library, wording
    from opkiln._audit.environment import Environment

    with Environment() as environment:
        problems = library.audit(path, environment).problems
    lacking = [each for each in problems if each.case.partition(".")[0] in ("undefined", "hidden", "linkage")]
    return wording.appendix(lacking, _SHOWN_IN_AN_EXCEPTION, path)


def explain_link(objects: Sequence[str], read: Sequence[str], output: str) -> str:
    """Returns a diagnosis to append to the `output` of a linker that was given `objects` and `read` other files."""
    try:
        from opkiln._audit import link, wording
        from opkiln._audit.environment import Environment

        with Environment() as environment:
            findings = link.after_failure(objects, read, output, environment)
        return wording.appendix(findings, _SHOWN_IN_AN_EXCEPTION)
    except Exception:
        return ""
