"""Rewrites a header so that chosen inline functions are defined in one source, and only declared in the rest."""

from __future__ import annotations

import re
from collections.abc import Sequence

from opkiln._builder.scan import without_comments

DEFINING = "OPKILN_DEFINES_SUPPORT"
"""The one source defines this macro."""


def set_apart(text: str, path: str, functions: Sequence[str]) -> str:
    """Returns a header's text with the bodies of `functions` kept only where `DEFINING` is defined.

    `path` and the original lines show in messages. A definition of any unforeseen shape stays as it is. A function
    outside its class is named with that class. Members of class templates must not be named, nor constructors, of
    whose two symbols clang emits only one.
    """
    definition = re.compile(
        rf"^(?P<indent> *)(?P<head>(?:[\w:]+ )+[&*]?(?P<name>{'|'.join(functions)})\([^;{{}}#]*?\)"
        r"(?: const)?(?: noexcept)?) \{\n.*?^(?P=indent)\}\n",
        re.M | re.S,
    )

    def rewritten(match: re.Match[str]) -> str:
        before = re.sub(r"(?m)^ *#.*", "", without_comments(text[: match.start()])).rstrip()
        # Anything else before it, such as `template <...>`, is a part of the definition.
        stands_alone = before.endswith((";", "{", "}", ":")) or re.search(r"(?m)^[A-Z_0-9]+\(.*\)\Z", before)
        if not (stands_alone and _is_whole(match[0])):
            return match[0]
        first, after = (text.count("\n", 0, end) + 1 for end in match.span())
        head = re.sub(r"\b(inline|\w+_NOINLINE) ", "", match["head"])
        declaration = "" if "::" in match["name"] else f"#line {first}\n{match['indent']}{head};\n"
        return (
            f"#ifdef {DEFINING}\n__attribute__((used))\n#line {first}\n{match[0]}"
            f"#else\n{declaration}#endif\n#line {after}\n"
        )

    quoted = re.sub(r'["\\]', r"\\\g<0>", path).replace("\n", "\\n")
    return f'#line 1 "{quoted}"\n{definition.sub(rewritten, text) if functions else text}'


def _is_whole(definition: str) -> bool:
    """Tells whether a definition's last brace is the one that closes its first, and each #if in it ends in it."""
    code = re.sub(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", "", without_comments(definition))
    braces = [1 if brace == "{" else -1 for brace in re.findall(r"[{}]", code)]
    conditions = 0
    for directive in re.findall(r"(?m)^ *# *(if|el|endif|define|undef|include)", code):
        conditions += (directive == "if") - (directive == "endif")
        if directive not in ("if", "el", "endif") or conditions < (directive == "el"):
            return False
    closes_early = any(not sum(braces[:end]) for end in range(1, len(braces)))
    return not (conditions or sum(braces) or closes_early)
