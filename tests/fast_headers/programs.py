"""Generates a C++ library and a program that uses some of it. Few names are shared by many declarations."""

import random
import re
import subprocess

PRELUDE = """
extern "C" int printf(const char *, ...);
inline unsigned trace, fuel = 400;
inline bool step(unsigned id) { trace = trace * 31 + id; return fuel && fuel--; }
template <class T> struct Box { T item; };
template <class...> using Void = void;
template <class T> requires (__is_class(T)) T no_pointer(T x) { return x; }
"""
SPACES = ("", "p", "q", "p::r", "p::inline v", "q::s")
NAMES, TRAITS, ALIASES = "fgh", ("Tr", "Us"), ("Al", "Am")
NUMBERS = ("int", "long", "double", "char", "bool")


class Generator:
    """Each line of its text stands alone, so that those which do not compile can be taken out."""

    def __init__(self, seed):
        self.random, self.count, self.classes = random.Random(seed), 0, []

    def any(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def id(self):
        self.count += 1
        return self.count

    def name(self):
        return self.any(*NAMES)

    def space(self):
        return self.any(*SPACES[1:]).replace("inline ", "")

    def qualifier(self):
        return self.any("", "", "::", lambda: f"{self.space()}::")

    def a_class(self):
        path = self.any(*self.classes or ["Box<int>"])
        return self.any(path, path, path, path.rpartition("::")[2])

    def type(self):
        return self.any(
            *[self.a_class] * 5,
            lambda: self.any(*NUMBERS),
            lambda: f"Box<{self.type()}>",
            lambda: self.qualifier() + self.any(*ALIASES),
            lambda: f"{self.a_class()}::type",
        )

    def value(self):
        return self.any(
            *[lambda: f"{self.type()}{{}}"] * 4,
            lambda: self.any("1", "2L", "3.0", "'c'", "nullptr", "{}", "{1}"),
            lambda: f"{self.qualifier()}object",
            lambda: f"&{self.qualifier()}object",
            lambda: f"{self.a_class()}::make()",
            lambda: f"{self.qualifier()}{self.any('red', 'blue')}",
        )

    def use(self, subject):
        """An expression that gives a number."""
        arguments = subject + self.any("", "", "", lambda: f", {self.value()}")
        return self.any(
            *[lambda: f"{self.qualifier()}{self.name()}({arguments})"] * 4,
            lambda: f"{subject}.{self.name()}({self.any('', self.value)})",
            lambda: f"{self.value()}.{self.name()}({subject})",
            lambda: f"({subject} {self.any('+', '==', '!=', '<<')} {self.value()})",
            lambda: f"no_pointer({subject})[{self.value()}]",
            lambda: f"{self.qualifier()}{self.any(*TRAITS)}<decltype({subject})>::value",
            lambda: f"{self.qualifier()}weight<decltype({subject})>",
            lambda: f"sizeof({self.type()}({subject}))",
            lambda: f"sizeof(typename decltype({subject})::type)",
            lambda: f"static_cast<const {self.a_class()} &>({subject}).{self.name()}()",
            lambda: f"int({subject})",
        )

    def guarded(self, use):
        """Whatever the use lacks now changes the result, and is no error."""
        return f"if constexpr (requires {{ unsigned({use}); }}) return unsigned({use}); else return 7u;"

    def number(self):
        return self.any(
            lambda: self.use(self.value()),
            lambda: f"[](auto x) {{ {self.guarded(self.use('x'))} }}({self.value()})",
            lambda: (
                f"[](auto x) {{ using namespace {self.space()}; {self.guarded(self.use('x'))} }}({self.value()})"
            ),
        )

    def body(self, is_template=False):
        if is_template and self.any(True, False):
            return f"{{ if (!step({self.id()})) return 0; {self.guarded(self.use('x'))} }}"
        return f"{{ return step({self.id()}) ? {self.count} + unsigned({self.any('0', '0', self.number)}) : 0; }}"

    def function(self, name, before="inline", after="", first=""):
        generic = self.any(*[""] * 5, "T", "const T &", "const Box<T> &", "T *")
        parameter = generic or self.any("{}", "const {} &", "const {} &", "{} &&", "{} *").format(self.type())
        more = "" if "operator" in name else self.any("", "", lambda: f", {self.type()}", ", int = 0")
        start = self.any("class T", "class T", "class T, class = typename T::type") if generic else ""
        start = start and f"template <{start}> "
        return (
            f"{start}{before} unsigned {name}({first}{parameter} x{more}) {after} {self.body(bool(generic))}"
        )

    def member(self, own):
        return self.any(
            lambda: self.function(self.name(), "", "const"),
            lambda: self.function(self.name(), "static"),
            lambda: self.function(self.any("operator+", "operator[]"), "", "const"),
            lambda: self.function(self.any(self.name, "operator<<"), "friend", first=f"const {own} &, "),
            lambda: f"{self.any('', 'virtual')} unsigned {self.name()}() const {self.body()}",
            lambda: f"{self.any('', '', 'explicit')} {own}(const {self.type()} &) {{ step({self.id()}); }}",
            lambda: f"template <class T> {own}(const Box<T> &) {{ step({self.id()}); }}",
            lambda: f"operator {self.type()}() const {{ step({self.id()}); return {{}}; }}",
            lambda: f"bool operator==(const {self.type()} &) const {{ return step({self.id()}); }}",
            lambda: f"~{own}() {{ step({self.id()}); }}",
            lambda: f"using type = {self.type()};",
            lambda: f"using {self.a_class()}::{self.name()};",
            lambda: f"static {self.type()} make() {{ return {{}}; }}",
            lambda: f"unsigned field{self.id()} = step({self.count});",
            lambda: f"static inline bool made{self.id()} = step({self.count});",
        )

    def declarations(self, space):
        """Returns some lines. Those of a class go together."""
        if self.any(True, False, False, False, False):
            own, base = f"C{self.id()}", self.any("", "", *(f": {path}" for path in self.classes[-1:]))
            members = [self.member(own) for _ in range(self.random.randrange(6))]
            self.classes.append(f"{space.replace('inline ', '')}::{own}".lstrip(":"))
            return [f"struct {own} {base} {{ {own}() {{}}", *members, "};"]
        value, trait = f"{{ static constexpr int value = {self.id()}; }};", self.any(*TRAITS)
        line = self.any(
            *[lambda: self.function(self.name())] * 6,
            lambda: self.function(self.any("operator+", "operator<<"), first=f"const {self.a_class()} &, "),
            lambda: f"unsigned {self.name()}({self.type()}) = delete;",
            lambda: f"template <> inline unsigned {self.name()}({self.type()} x) {self.body()}",
            lambda: f"template <class T, class = void> struct {trait} {value}",
            lambda: f"template <> struct {trait}<{self.type()}> {value}",
            lambda: f"template <class T> struct {trait}<Box<T>> {value}",
            lambda: f"template <class T> struct {trait}<T, Void<decltype({self.use('T{}')})>> {value}",
            lambda: f"template <class T> inline int weight = {self.any('1', 'step(2)')};",
            lambda: f"template <> inline int weight<{self.type()}> = {self.id()};",
            lambda: f"using {self.any(*ALIASES)} = {self.type()};",
            lambda: f"using {self.space()}::{self.any(self.name, *ALIASES, *TRAITS)};",
            lambda: f"using namespace {self.space()};",
            lambda: f"{self.any('inline', 'static')} {self.type()} object;",
            lambda: f"static const unsigned loaded{self.id()} = {self.number()};",
            lambda: f"enum {self.any('', 'Colour')} {{ {self.any('red', 'blue')} = {self.id()} }};",
        )
        return [line]

    def text(self):
        lines = [f"namespace {space} {{}}" for space in SPACES[1:]]
        for _ in range(120):
            space = self.any(*SPACES)
            inner = self.declarations(space)
            lines += [f"namespace {space} {{", *inner, "}"] if space else inner
        calls = [f'printf("%u ", unsigned({self.number()}));' for _ in range(self.any(6, 12, 40))]
        return lines, ["int main() {", *calls, 'printf("%u", trace); }']


def write_program(seed, compiler, header, source):
    """Returns False if taking out lines does not make it compile."""
    texts = dict(zip((header, source), Generator(seed).text(), strict=True))
    starts = {header: " ".join(PRELUDE.split()), source: f'#include "{header}"'}
    for _ in range(30):
        for path, lines in texts.items():
            path.write_text("\n".join([starts[path], *lines, ""]))
        done = subprocess.run([*compiler, "-fsyntax-only", source], capture_output=True, text=True)
        if not done.returncode:
            return True
        for path, number in re.findall(r"(?m)^(.*?):(\d+):\d+: +(?:error|required from here)", done.stderr):
            lines = texts[header if path == str(header) else source]
            line = lines[int(number) - 2]
            if int(number) > 1 and line.count("{") == line.count("}"):
                lines[int(number) - 2] = ""
    return False
