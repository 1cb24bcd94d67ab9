"""Takes C++ symbols apart, as far as is needed to tell how two of them are related."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from opkiln._platform.linux.demangle import demangle

# A vtable or typeinfo, then a nested name with its qualifiers, then the abbreviation of std::.
_LEAD = re.compile(r"_Z(?:T[VIST])?(?:N[rVKRO]*)?(St)?")
_LENGTH = re.compile(r"[1-9]\d{0,3}")
_OPERATOR = re.compile(r"\boperator(?:\(\)|<=>|<<=?|>>=?|->\*?|[<>]=?| (?=\w)) ?")
_STRING = re.compile(r"basic_string<char, std::char_traits<char>, std::allocator<char> ?> ?")
_NEW_ABI = re.compile(r"__cxx11::|\[abi:cxx11\]")


class Name(NamedTuple):
    qualified: str
    """With its template arguments, without result and parameters."""
    plain: str
    """Without the template arguments too."""
    neutral: str
    """The whole signature, the same under both of libstdc++'s ABIs."""


def readable(symbol: str) -> str:
    return shortened(demangle(symbol))


def shortened(text: str) -> str:
    return re.sub(r"(?<=>) (?=>)", "", _STRING.sub(_short_string, text))


def _short_string(match: re.Match[str]) -> str:
    before_word = match[0].endswith(" ") and not match.string.startswith(">", match.end())
    return "string " if before_word else "string"


def has_new_abi(symbol: str) -> bool:
    return "cxx11" in symbol


def identifiers(symbol: str) -> list[str]:
    """Returns the leading names of a mangled symbol, up to a template argument, an operator or the parameters."""
    lead = _LEAD.match(symbol)
    if not lead:
        return []
    found, position = ["std"] if lead[1] else [], lead.end()
    while length := _LENGTH.match(symbol, position):
        position = length.end() + int(length[0])
        found.append(symbol[length.end() : position])
        if "N" not in lead[0]:
            break
    return found


def mangled(parts: list[str]) -> str:
    return "".join("St" if part == "std" else f"{len(part)}{part}" for part in parts)


def private_spellings(symbol: str) -> list[str]:
    """Returns how the symbol would be spelled if its definition were `static`, or in an unnamed namespace."""
    parts = identifiers(symbol)
    if not parts:
        # A C++ variable at file scope is mangled only if it is static.
        return [] if symbol.startswith("_Z") else [f"_ZL{len(symbol)}{symbol}"]
    outer, last = mangled(parts[:-1]), mangled(parts[-1:])
    lead, _, rest = symbol.partition(outer + last)
    unnamed = f"{outer}12_GLOBAL__N_1"
    nested = f"{lead}{unnamed}{{}}{last}{rest}" if "N" in lead else f"_ZN{unnamed}{{}}{last}E{rest}"
    return [f"{lead}{outer}L{last}{rest}", nested.replace("{}", ""), nested.replace("{}", "L")]


@functools.lru_cache(maxsize=4096)
def parse(symbol: str) -> Name:
    neutral = _NEW_ABI.sub("", readable(symbol))
    # The brackets in an operator's name open nothing.
    text = _OPERATOR.sub(lambda match: "operator" + match[0][8:].strip().encode().hex(), neutral)
    qualified, plain, depth = "", "", 0
    for character in text.replace("(anonymous namespace)", "{unnamed}"):
        if depth == 0 and character == "(":
            break
        if depth == 0 and character == " " and not symbol.startswith("_ZT"):  # the result type ends here
            qualified = plain = ""
            continue
        depth += character == "<"
        qualified += character
        plain += "" if depth else character
        depth -= character == ">"
    return Name(qualified, plain, neutral)
