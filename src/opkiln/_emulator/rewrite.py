"""Turns preprocessed CUDA into C++. Macros are gone by then, and every line keeps its number."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

_MARKER = re.compile(r'(?m)^# (\d+) "(.*)"((?: \d)*)$')
_TOKEN = re.compile(
    r"""(?m)^\#.*$ | (?:u8|[uUL])?R"(\w*)\((?s:.*?)\)\1" | "(?:\\.|[^"\\\n])*" | \.?\d(?:'?[\w.])*
    | '(?:\\.|[^'\\\n])*' | \w+ | <<[ ]?< | :: | -> | \S""",
    re.X,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_KEYWORDS = {"if", "else", "for", "while", "switch", "return", "do", "constexpr"}
_NO_FUNCTION = {"struct", "class", "union", "enum", "namespace"}
_INTEGER = re.compile(r"(?:(?:unsigned|signed|int|long) ?)+|(?:std ?:: ?)?(?:u?int(?:32|64)_t|size_t)")
# What may follow the parameters of a function, which look like a cast if they have no names.
_AFTER_PARAMETERS = re.compile(
    r"const(?:expr|eval)?|volatile|noexcept|throw|override|final|mutable|static|requires|try|asm"
    r"|__(?:asm|attribute|restrict)(?:__)?|__opkiln_\w+"
)
_OWN = "::opkiln::emulator"


class Token(NamedTuple):
    text: str
    start: int
    end: int
    file: str


class Rewritten(NamedTuple):
    text: str
    has_volatile: bool
    asks_for_active_lanes: bool


def rewrite(text: str, for_host: str | None = None) -> Rewritten:
    """`text` was preprocessed for the device. `for_host` is the same for the host, if the two may differ."""
    source = _Source(_with_host_bodies(text, for_host) if for_host else text)
    has_volatile = False
    for _, body in _bodies(source):
        _note_returns(source, body)
    for index, token in enumerate(source.tokens):
        if token.text in ("<<<", "<< <") and source.word(index - 1) != "operator":
            _rewrite_launch(source, index)
        elif token.text == "__opkiln_global__":
            _rewrite_kernel(source, index)
        elif token.text == "__opkiln_shared__":
            _rewrite_shared(source, index)
        elif token.text in ("asm", "__asm__", "__asm"):
            _refuse_ptx(source, index)
        elif token.text == "__opkiln_bounds__":
            source.replace(index, source.closer(index + 1), "")
        elif token.text == "__noinline__" and source.word(index - 1) not in "(,":
            source.replace(index, index, "__attribute__((noinline))")
        elif token.text in ("(", "static_cast") and index not in source.replaced:
            _rewrite_cast(source, index)
        has_volatile |= token.text == "volatile" and "asm" not in source.word(index - 1)
    asks = any(token.text in ("__activemask", "coalesced_threads") for token in source.tokens)
    return Rewritten(re.sub(r"\b__assert_fail\b", "opkiln_assert_fail", source.edited()), has_volatile, asks)


class _Source:
    """The tokens of the program's own files, and the edits to them."""

    def __init__(self, text: str) -> None:
        self.text, self.tokens = text, list(_own_tokens(text))
        self.kernels: list[range] = []
        self.replaced: set[int] = set()
        self._edits: list[tuple[int, int, int, str]] = []
        self._partners: dict[int, int] = {}
        opened = []
        for index, token in enumerate(self.tokens):
            if token.text in _CLOSERS:
                opened.append(index)
            elif token.text in (")", "]", "}") and opened:
                self._partners[index] = opened.pop()
                self._partners[self._partners[index]] = index

    def word(self, index: int) -> str:
        return self.tokens[index].text if 0 <= index < len(self.tokens) else ";"

    def closer(self, index: int) -> int:
        """Returns the other bracket of a pair, or the token itself."""
        return self._partners.get(index, index)

    def ahead(self, index: int) -> Iterator[int]:
        """Yields the tokens from one on, without what is in brackets."""
        while index < len(self.tokens):
            yield index
            index = max(index, self.closer(index)) + 1

    def statement_start(self, index: int) -> int:
        while self.word(index - 1) not in (";", "{", "}", ":"):
            index = min(index - 1, self.closer(index - 1))
        return index

    def is_in_function(self, index: int) -> bool:
        while index > 0 and self.word(index - 1) != "{":
            index = min(index - 1, self.closer(index - 1))
        head = map(self.word, range(self.statement_start(max(index - 1, 0)), index))
        return index > 0 and "namespace" not in head and self.word(index - 2) != '"C"'

    def on_one_line(self, first: int, last: int) -> str:
        """Returns the text of some tokens, with a space wherever anything is between two."""
        chosen = self.tokens[first : last + 1]
        return "".join(
            " " * (at > 0 and chosen[at - 1].end < each.start) + each.text for at, each in enumerate(chosen)
        )

    def replace(self, first: int, last: int, text: str) -> None:
        self.replaced.update(range(first, last + 1))
        for index in range(first, last + 1):
            self._edit(self.tokens[index].start, self.tokens[index].end, text if index == first else "")

    def insert_before(self, index: int, text: str) -> None:
        self._edit(self.tokens[index].start, self.tokens[index].start, text)

    def insert_after(self, index: int, text: str) -> None:
        self._edit(self.tokens[index].end, self.tokens[index].end, text)

    def edited(self) -> str:
        parts, done = [], 0
        for start, end, _, text in sorted(self._edits):
            if start >= done:
                parts += [self.text[done:start], text]
                done = end
        return "".join([*parts, self.text[done:]])

    def _edit(self, start: int, end: int, text: str) -> None:
        self._edits.append((start, end, len(self._edits), text))


def _own_tokens(text: str) -> Iterator[Token]:
    """Yields the tokens of all files but the C++ library's and opkiln's, which are most of the text."""
    markers = list(_MARKER.finditer(text))
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    parts = list(zip(markers, ends, strict=False))
    own = {
        marker[2]
        for marker, end in parts
        if "3" not in marker[3]
        or any(text.find(word, marker.end(), end) >= 0 for word in ("__opkiln_", "<<<", "asm vol"))
    }
    for marker, end in parts:
        if marker[2] in own:
            found = _TOKEN.finditer(text, marker.end(), end)
            yield from (Token(each[0], *each.span(), marker[2]) for each in found if each[0][0] != "#")


def _rewrite_launch(source: _Source, index: int) -> None:
    statement = itertools.takewhile(lambda at: source.word(at) not in ";}", source.ahead(index))
    closing = (at for at in statement if [*map(source.word, range(at, at + 4))] == [">", ">", ">", "("])
    if (end := next(closing, None)) is None:
        return  # the compiler will name the line
    configuration = source.on_one_line(index + 1, end - 1)
    source.insert_before(_start_of_callee(source, index), "(")
    source.replace(index, end + 2, "")
    source.insert_after(source.closer(end + 3), f", {_OWN}::launch({{}}, {configuration}))")


def _start_of_callee(source: _Source, index: int) -> int:
    """Returns where the expression starts that ends before a `<<<`."""
    while True:
        word = source.word(index - 1)
        if word == ">":
            depth = 0
            while source.word(index := index - 1) != ";":
                index = min(index, source.closer(index))
                depth += {">": 1, "<": -1}.get(source.word(index), 0)
                if not depth:
                    break
        elif word in (")", "]"):
            index = source.closer(index - 1)
            if not _is_name(before := source.word(index - 1)) and before != "]" and before != ">":
                return index
        elif _is_name(word):
            index -= 1 + (source.word(index - 2) == "template")
            if source.word(index - 1) not in ("::", ".", "->"):
                return index
            index -= 1
            if (
                source.word(index) == "::"
                and not _is_name(source.word(index - 1))
                and source.word(index - 1) != ">"
            ):
                return index
        else:
            return index


def _is_name(word: str) -> bool:
    return word.isidentifier() and word not in _KEYWORDS


def _rewrite_kernel(source: _Source, index: int) -> None:
    """Has a kernel put its body aside, with its arguments, for the launch that follows its call."""
    source.replace(index, index, "__attribute__((noinline, used))")
    body = next((at for at in source.ahead(index) if source.word(at) in (";", "{")), index)
    if source.word(body) != "{":
        return
    bounds = "1024"
    for at in range(source.statement_start(index), body):
        if source.word(at) == "__opkiln_bounds__":
            bounds = f"{_OWN}::first_of{source.on_one_line(at + 1, source.closer(at + 1))}"
    source.insert_after(body, f" {_OWN}::prepare({bounds}, [=]() mutable {{")
    source.insert_before(source.closer(body), f" {_OWN}::reach_end(); }}); ")
    source.kernels.append(range(body, source.closer(body)))


def _note_returns(source: _Source, body: int) -> None:
    """A thread that returns from a function with a barrier has left, and has not gone past that barrier."""
    inside = range(body, source.closer(body))
    if any(source.word(at).startswith(("__syncthreads", "sync")) for at in inside):
        for at in (at for at in inside if source.word(at) == "return" and source.word(at + 1) == ";"):
            source.replace(at, at + 1, f"{{ {_OWN}::note_return(); return; }}")


def _rewrite_shared(source: _Source, index: int) -> None:
    """A core runs one block at a time, so shared memory is the core's own."""
    first = source.statement_start(index)
    last = next((at for at in source.ahead(index) if source.word(at) == ";"), index)
    outer = list(itertools.takewhile(last.__gt__, source.ahead(first)))
    storage = [at for at in outer if source.word(at) in ("static", "extern", "__opkiln_shared__")]
    is_dynamic, is_local = "extern" in map(source.word, storage), source.is_in_function(index)
    # gcc ignores the assembler's name of a variable in a template, so a function gets a reference.
    static = "static thread_local __attribute__((aligned(16)))"
    kept = static if not is_dynamic else "" if is_local else "extern __thread"
    for at in (at for at in outer if at > storage[0] and source.word(at) == "alignas"):
        source.replace(at, at, "__attribute__((aligned")
        source.insert_after(source.closer(at + 1), "))")
    for at in storage:
        source.replace(at, at, kept if at == index else "")
    if is_dynamic:
        for at in (at for at in outer if source.word(at) == "[" and source.word(at + 1) == "]"):
            end = next(later for later in source.ahead(at) if source.word(later) in ",;")
            if is_local:
                source.replace(at - 1, at - 1, f"(&{source.word(at - 1)})")
                source.insert_before(end, f" = {_OWN}::DynamicShared()")
            else:
                source.insert_after(_last_bracket(source, at), ' __asm__("opkiln_dynamic_shared")')
    elif source.kernels and index in source.kernels[-1]:
        names = [source.word(at - 1) for at in _ends_of_names(source, outer, last)]
        source.insert_after(
            last, "".join(f" {_OWN}::claim_shared((const void *)&{n}, sizeof {n});" for n in names)
        )


def _last_bracket(source: _Source, index: int) -> int:
    while source.word(source.closer(index) + 1) == "[":
        index = source.closer(index) + 1
    return source.closer(index)


def _ends_of_names(source: _Source, outer: list[int], last: int) -> Iterator[int]:
    """Yields the token after each name that a declaration declares."""
    depth = 0
    for at in (*outer, last):
        depth += {"<": 1, ">": -1}.get(source.word(at), 0)
        if not depth and source.word(at) in "[,;" and _is_name(source.word(at - 1)):
            yield at


def _rewrite_cast(source: _Source, index: int) -> None:
    """Has `(int)x` and `static_cast<int>(x)` saturate. The runtime refuses other conversions that would."""
    is_plain = source.word(index) == "("
    first = index + (1 if is_plain else 2)
    end = next((at for at in range(first + 1, first + 5) if source.word(at) == (")" if is_plain else ">")), 0)
    if not end or not _INTEGER.fullmatch(name := " ".join(map(source.word, range(first, end)))):
        return
    cast, before, after = f"({_OWN}::Cast<{name}>)", source.word(index - 1), source.word(end + 1)
    if not is_plain:
        source.insert_after(end + 1, f"{cast}(")
        source.insert_before(source.closer(end + 1), ")")
    elif (
        not _is_name(before) and (after == "(" or _is_name(after)) and not _AFTER_PARAMETERS.fullmatch(after)
    ):
        source.insert_after(end, cast)


def _refuse_ptx(source: _Source, index: int) -> None:
    """The compiler refuses the call that takes its place, with its line, if the program uses it at all."""
    opening = index + 1 + ("volatile" in source.word(index + 1))
    is_statement = source.word(index - 1) in (";", "{", "}", ":", "else", ")")
    if is_statement and source.word(opening) == "(" and source.word(opening + 1) != '""':
        source.replace(index, source.closer(opening), f"{_OWN}::inline_ptx()")


def _with_host_bodies(for_device: str, for_host: str) -> str:
    """Returns the device's text, in which each function whose body is another for the host has both."""
    device, host = _Source(for_device), _Source(for_host)
    host_bodies = dict(_bodies(host))
    for key, body in _bodies(device):
        other = host_bodies.get(key)
        if other is None or host.on_one_line(other, host.closer(other)) == device.on_one_line(
            body, device.closer(body)
        ):
            continue
        head = list(map(device.word, range(device.statement_start(body), body)))
        if "__opkiln_global__" not in head:
            device.insert_before(body, f"{{ if ({_OWN}::is_on_device()) ")
            device.insert_after(
                device.closer(body), f" else {host.on_one_line(other, host.closer(other))} }}"
            )
    return device.edited()


def _bodies(source: _Source) -> Iterator[tuple[object, int]]:
    """Yields what tells each function from the others, and where its body starts."""
    head: list[str] = []
    counts: dict[object, int] = {}
    index = 0
    while index < len(source.tokens):
        word = source.word(index)
        is_body = word == "{" and "(" in head and _NO_FUNCTION.isdisjoint(_without_template_parameters(head))
        if is_body:
            key = (source.tokens[index].file, *head)
            counts[key] = counts.get(key, 0) + 1
            yield (key, counts[key]), index
        head.append(word)
        if word in (";", "{", "}"):
            head = []
        index = (max(index, source.closer(index)) if is_body or word in "([" else index) + 1


def _without_template_parameters(words: list[str]) -> Iterator[str]:
    depth = 0
    for word in words:
        depth += {"<": 1, ">": -1}.get(word, 0)
        if depth <= 0:
            yield word
