import pickle

import pytest

import opkiln

TOML = """
format = 1

[extensions.kernel]
framework = "ctypes"
sources = ["csrc/*.c"]
include-dirs = ["csrc/include"]
defines = { HEAD = 1, KEPT = 2 }

[extensions.kernel.specializations.d6]
defines = { HEAD = 6 }
"""


@pytest.fixture
def package(project):
    project.write("pkg/__init__.py", "")
    project.write("pkg/ops.py", "import opkiln\next = opkiln.Extension.from_package(__name__, 'kernel')")
    project.write("pkg/csrc/a.c", "#include <ten.h>\nint f(void) { return HEAD * TEN + KEPT; }")
    project.write("pkg/csrc/include/ten.h", "#define TEN 10")
    return project.write("pkg/opkiln.toml", TOML)


@pytest.mark.parametrize(
    "saved", [TOML, "\ufeff" + TOML, TOML.replace("\n", "\r\n"), TOML.replace("include-", "include_")]
)
def test_a_file_works_however_it_was_saved(package, saved):
    package.write_bytes(saved.encode())

    assert opkiln.Extension.from_file(package, "kernel").ops.f() == 12


def test_a_package_or_a_module_in_it_finds_its_file(project, package):
    code = "print(opkiln.Extension.from_package('pkg', 'kernel').ops.f()); import pkg.ops; print(pkg.ops.ext.ops.f())"

    assert project.run(code).split() == ["12", "12"]
    assert "there is no package 'absent'" in project.fail("opkiln.Extension.from_package('absent', 'kernel')")
    assert "package 'json' has no opkiln.toml" in project.fail(
        "opkiln.Extension.from_package('json', 'kernel')"
    )


def test_a_declared_specialisation_is_the_same_sibling_by_every_way(package):
    base = pickle.loads(pickle.dumps(opkiln.Extension.from_file(package.parent, "kernel")))

    by_name = opkiln.Extension.from_file(package, "kernel_d6")

    assert by_name == base.specialize("d6") == base.specialize("d6", defines={"HEAD": 6})
    assert (by_name.ops.f(), base.ops.f()) == (62, 12)
    with pytest.raises(opkiln.DeclarationError, match="Did you mean 'd6'"):
        base.specialize("d66")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("include-dirs", "include-dir", "unknown field 'include_dir'. Did you mean 'include_dirs'"),
        ('["csrc/include"]', '"csrc/include"', "'include_dirs' must be a list"),
        ('"ctypes"', '"ctype"', "Did you mean 'ctypes'"),
        ("[extensions.kernel]", "[extension.kernel]", "unknown key 'extension'. Did you mean 'extensions'"),
        ("[extensions.kernel]", "[extensions]", "'extensions.framework' must be a table"),
        ("specializations", "specialisations", "Did you mean 'specializations'"),
        ("defines = { HEAD = 6 }", "define = {}", "extension 'kernel_d6': unknown field 'define'"),
        ("format = 1", "format = 2", "reads format 1"),
        ("format = 1", "conflicts = 'old'", "'conflicts' must be a list"),
        ("format = 1", "conflicts = ['old<2']", "with no versions"),
        ("sources =", "include_dirs = []\nsources =", "'include_dirs' twice"),
        ("sources =", "depends = ['kernal']\nsources =", "depends on 'kernal'.*Did you mean 'kernel'"),
        ('"ctypes"', "ctypes", r"not valid TOML: .*line 5"),
        ('"ctypes"', '"ctypes" # caf\udce9', "not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_nearest(package, old, new, message):
    package.write_bytes(TOML.replace(old, new).encode(errors="surrogateescape"))

    with pytest.raises(opkiln.DeclarationError, match=f"^{package}: .*{message}"):
        opkiln.Extension.from_file(package, "kernel")


def test_an_unknown_extension_offers_the_nearest(package):
    with pytest.raises(opkiln.DeclarationError, match=r"no extension 'kernal'\. Did you mean 'kernel'"):
        opkiln.Extension.from_file(package, "kernal")


def test_build_fills_the_cache_and_goes_on_after_a_failure(project, package):
    package.write_text(
        TOML.replace("format = 1", '[extensions.broken]\nframework = "ctypes"\nsources = ["absent.c"]')
    )

    done = project.command("build", ".")

    assert done.returncode == 1 and "absent.c does not exist" in done.stderr
    assert [line.split()[:2] for line in done.stdout.splitlines()] == [
        ["broken", "failed"],
        ["kernel", "build"],
        ["kernel_d6", "build"],
    ]
    assert project.command("build", "pkg", "kernel_d6").stdout.split()[:2] == ["kernel_d6", "cache"]
    assert project.command("build", "no/such/place").returncode == 1
