"""The notation of shape rules, and their agreement with kernels. Nothing is compiled."""

import random
import re
import warnings

import pytest

import opkiln
from opkiln._portable import abi, notation
from opkiln._portable.notation import RuleError
from opkiln._portable.schema import read_schemas
from opkiln._portable.shapes import ShapeRule
from opkiln._portable.steps import Steps


def registration(rule, *signatures, place="a.cpp:3", device="cpu"):
    """What the header would say of kernels such as "i:float32 s:int8 o:float32". Flags may follow a second colon."""
    kernels = []
    for signature in signatures:
        kernel = object.__new__(abi.Kernel)
        roles, kernel.dtypes, flags = zip(
            *(f"{word}:0".split(":")[:3] for word in signature.split()), strict=True
        )
        kernel.flags = tuple(map(int, flags))
        kernel.roles, kernel.device, kernel.place, kernel.is_emulated = "".join(roles), device, place, False
        kernels.append(kernel)
    return abi.Registration(rule, place, kernels, abi.FIRST_LAYOUT, (), None, None)


@pytest.mark.parametrize(
    ("rule", "problem", "pointed"),
    [
        ("f(x[n], k -> y[n]", "was never closed", "("),
        ("f(x[n] k) -> y[n]", "invalid syntax", "x["),
        ("f x[n], k -> y[n]", "invalid syntax", "x["),
        ("x[n], k -> y[n]", "must start with the operator's name", "x["),
        ("f(x[n], k) ->", "invalid syntax", ""),
        ("f(x[n], k) \u2192 y[n]", "has no meaning here", "\u2192"),
        ("f(x(n), k) -> y[n]", "shape in square brackets", "x("),
        ("f(in[n], k) -> y[n]", "keyword of Python", "in"),
        ("f(x[..., ...], k) -> y[]", "only one '...'", "x["),
        ("f(x[n], x) -> y[n]", "named twice", "x)"),
        ("f(x[n], k) ->  y[n ** 2]", "give the shape with @ext.shape", "n **"),
        ("f(x[n], k) -> y[-1]", "whole numbers", "-1"),
        ("f(x[n], k) -> y[m]", "no input gives the 'm' of y[m]", "y[m]"),
        ("f(x[n], k) -> y[...]", "no input gives the '...'", "y["),
        ("f(x[2 * n], k) -> y[2]", "no input gives the 'n'", "x["),
        ("f(x[n], k) -> y[x]", "'x' is no integer", "y["),
        ("f(x[n], k) -> x[n]", "'x' is an input too", "x[n]"),
        ("f(x[n], k=n) -> y[n]", "a default must be", "n)"),
        ("f(x[n], k=300) -> y[n]", "'k' has the default 300", "k="),
        ("f(x[n], k=0.5) -> y[n]", "'k' has the default 0.5", "k="),
        ("f(x[n]) -> y[n]", "takes 3 parameter(s): (In<float32>, int8, Out<float32>)", "f("),
        ("f(x[n], k[n]) -> y[n]", "'k' has a shape, and so needs In<T>", "k["),
        ("f(x[n], k, y[n])", "'y' is an input, and outputs come last", "y["),
        ("f(x[n]) -> (k, y[n])", "'k' is an output, and so needs Out<T>", "k,"),
    ],
)
def test_a_wrong_rule_is_pointed_at(rule, problem, pointed):
    with pytest.raises((opkiln.LoadError, RuleError), match=re.escape(problem)) as raised:
        ShapeRule(read_schemas([registration(rule, "i:float32 s:int8 o:float32")])["f"]).require_complete()

    column = getattr(raised.value, "column", None) or str(raised.value).splitlines()[-1].find("^") - 2
    assert rule[max(0, column) :].startswith(pointed)


def test_kernels_of_one_name_must_agree():
    rule, floats = "f(x[n]) -> y[n]", "i:float32 o:float32"
    for second, problem in [
        (registration("f(x[n]) -> y[2]", "i:int8 o:int8", place="b.cpp:9"), "a.cpp:3 gives f the rule"),
        (
            registration(rule, floats, place="b.cpp:9"),
            "two kernels take float32 on cpu, at a.cpp:3 and b.cpp:9",
        ),
        (registration(rule, "m:int8 o:int8", place="b.cpp:9"), "is In<float32> in the first kernel"),
        (registration(rule, "i:float32 o:int8", place="b.cpp:9", device="cuda"), "give different dtypes"),
    ]:
        with pytest.raises(opkiln.LoadError, match=f"^b.cpp:9: .*{re.escape(problem)}"):
            read_schemas([second, registration(rule, floats)])


def test_a_listed_in_out_array_is_returned_in_its_place():
    schema = read_schemas([registration(" f( x[n],\n y[n] )->(z[ ], y)", "m:int8 m:int8 o:int8")])["f"]

    assert schema.returned("xy", "z") == ("x", "z", "y")


@pytest.mark.parametrize(
    ("rule", "kernel", "problem"),
    [
        ("f(x[<=n]) -> y[n]", "i:int8 o:int8", "only an output's size may have a <="),
        ("f(x[n]) -> y[<=n, <=n]", "i:int8 o:int8", "only one <="),
        ("f(x[n]) -> y[<n]", "i:int8 o:int8", "'<' has no meaning here"),
        ("f(x[n]) -> y[<=n]", "i:int8 w:int8", "has a <=, and so needs Out<T> or Saved<T>"),
        ("f(x[n]) -> x[<=n]", "m:int8", "'x' is an input too"),
        ("f(x[n]) -> y[n]=None", "i:int8 o:int8", "an output has no default"),
        ("f(x[n]=None, k) -> y[]", "i:int8:2 s:int8 o:int8", "with a default must come last"),
        ("f(x[n]=None) -> y[]", "i:int8 o:int8", "has the default None, and so needs Optional<...>"),
        ("f(x[n]=None) -> y[n]", "i:int8:2 o:int8", "no input gives the 'n' of y[n] in every call"),
        ("f(x[n], z[2 * n]) -> y[]", "i:int8:2 i:int8 o:int8", "no input gives the 'n' of z[2 * n]"),
        ("f(x[n]) -> y[n]", "i:int8:4 o:int8", "no input gives the 'n' of y[n]"),
        ("f(x, k) -> y[k]", "i:int8 s:int8:2 o:int8", "'k' may be None, so it cannot be a size"),
        ("f(x, k) -> y[k]", "i:int8 s:int64:4 o:int8", "'k' is no integer"),
        ("f(x, k) -> y[k[0]]", "i:int8 s:float64:4 o:int8", "k[0] needs 'k' to be a List<int64_t>"),
        ("f(x, k) -> y[k[0]]", "i:int8 s:int64:6 o:int8", "'k' may be None"),
        ("f(x, k[2]) -> y[k[2]]", "i:int8 s:int64:4 o:int8", "k[2] has no item 2"),
        ("f(x, k[2]=(1,)) -> y[]", "i:int8 s:int64:4 o:int8", "has a default of 1 item(s)"),
        ("f(x, k=1) -> y[]", "i:int8 s:int64:4 o:int8", "has the default 1, but parameter 2"),
        ("f(x, k='a') -> y[]", "i:int8 s:float64 o:int8", "has the default 'a'"),
        ("f(x, k=1) -> y[]", "i:int8 s:string o:int8", "has the default 1"),
        ("f(x, k='a) -> y[]", "i:int8 s:string o:int8", "unterminated string"),
        ("f(x[n]) -> y[max(n)]", "i:int8 o:int8", "a size is made of"),
        ("f(device) -> y[]", "s:int8 o:int8", "a call chooses with device="),
        ("f() -> y[]", "w:int8", "needs an input, or an output that is no Scratch<T>"),
        pytest.param(
            f"f(x[n]) -> y[{'n + ' * 1500}n]", "i:int8 o:int8", "nests more than 100 deep", id="deep"
        ),
        pytest.param(
            f"f(x[n]) -> y[{'-' * 8000}n]", "i:int8 o:int8", "nests more than 100 deep", id="deeper"
        ),
        pytest.param(f"f(x[n]) -> y[{'n' * 10**7}]", "i:int8 o:int8", "but may have 8192", id="long"),
    ],
)
def test_a_rule_that_misuses_a_kind_of_parameter_is_refused(rule, kernel, problem):
    with pytest.raises((opkiln.LoadError, RuleError), match=re.escape(problem)):
        ShapeRule(read_schemas([registration(rule, kernel)])["f"]).require_complete()


def test_kernels_may_differ_in_one_outputs_type_if_the_devices_agree():
    rule, narrow, wide = "f(x) -> (y[], z[])", "i:int8 o:int8 w:int8", "i:int8 o:int64 w:int64"
    schema = read_schemas([registration(rule, narrow, wide), registration(rule, narrow, device="cuda")])["f"]

    assert schema.options == ["out_dtype"]
    for kernels, problem in [
        (
            [registration(rule, narrow, wide), registration(rule, wide, narrow, device="cuda")],
            "in their order too",
        ),
        ([registration(rule, narrow, "i:int8 o:int8 w:int64")], "two kernels take int8 on cpu"),
    ]:
        with pytest.raises(opkiln.LoadError, match=problem):
            read_schemas(kernels)


def test_rules_that_differ_only_in_spelling_mean_the_same():
    one = "f(x[...,d],k[2]=[1,-2],s='a = \"b\"',t=true)->y[<=d//2,min(d,1,k[0])],z[]"
    other = "f( (x[(..., d)]), k[0x2] = (+1, -2,), s = 'a = \"b\"', t=True, ) -> (y[<= (d / 2), min(min(d, 1), k[0])], z[ ],)"

    assert notation.parse(one).meaning() == notation.parse(other).meaning()
    assert [argument.defaults for argument in notation.parse(one).inputs] == [
        (),
        ((1, -2),),
        ('a = "b"',),
        (True,),
    ]


def test_any_text_is_a_rule_or_is_refused_at_a_column_in_it():
    generator = random.Random(0)
    valid = "f(x[..., n], h[n, m], k[2]=(1, 2), s='a', e=1e-3) -> (y[..., <=max(n / 2, k[0])], z[])"
    kernel = "i:int8 i:int8:2 s:int64:4 s:string s:float32 o:int8 k:int8"
    pieces = [
        *"()[],=<>-+*/.'\"\\#:;@!~{}%&|^ \0\u00e9",
        "...",
        "<=",
        "->",
        "None",
        "True",
        "true",
        "min",
        "if",
        "1if",
    ]
    pieces += [
        "x",
        "n",
        "m",
        "k",
        "y",
        "0",
        "1",
        "1j",
        "1e999",
        "9" * 30,
        "9" * 5000,
        "0x",
        "b''",
        "f'{x}'",
        "()",
        "[]",
    ]
    accepted = 0

    for _ in range(20_000):
        tokens = re.findall(r"\.\.\.|<=|->|\w+|.", valid)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(tokens))
            tokens[at : at + generator.choice([0, 1, 1, 4])] = generator.choices(
                pieces, k=generator.randint(0, 2)
            )
        text = notation.on_one_line("".join(tokens))
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                notation.parse(text)
            rule = ShapeRule(read_schemas([registration(text, kernel)]).popitem()[1])
            rule.require_complete()
            accepted += len(Steps(rule).of_call()) > 0
        except RuleError as error:
            assert 0 <= error.column <= len(text), text
        except opkiln.LoadError as error:
            assert text in str(error)
        assert not warned, text

    assert 200 < accepted < 10_000
