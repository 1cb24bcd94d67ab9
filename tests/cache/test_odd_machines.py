"""Read-only, full and noexec disks, strange paths and locales, and machines with no compiler."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

import opkiln
from tests.support import ANSWER, LOAD_ANSWER, clang, finish, missing, program, write


def mounted(*commands):
    """A prefix that runs a process after these commands, in a mount namespace of its own."""
    prefix = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*prefix, "true"]).returncode:
        missing("support for mount namespaces")
    return [*prefix, "sh", "-ec", "; ".join([*commands, 'exec "$@"']), "sh"]


def read_only(path):
    return f"mount --bind {shlex.quote(str(path))} {shlex.quote(str(path))}; mount -o remount,bind,ro {path}"


def test_a_warm_read_only_cache_loads(project):
    project.answer(2).build()
    project.compiled()

    done = finish(
        project.start(LOAD_ANSWER, prefix=mounted(read_only(project.cache), read_only(project.root)))
    )

    assert (done.stdout, done.stderr, project.compiled()) == ("2\n", "", [])


@pytest.mark.parametrize("trouble", ["read-only", "noexec", "no home", "a file"])
def test_an_unusable_cache_builds_elsewhere_and_says_so(project, trouble):
    project.answer(3)
    spare = project.folder / "spare"
    spare.mkdir()
    project.cache.touch() if trouble == "a file" else project.cache.mkdir()
    options, message = {
        "read-only": ({"prefix": mounted(read_only(project.cache))}, "is not writable"),
        "noexec": (
            {"prefix": mounted(f"mount -t tmpfs -o noexec,mode=700 none {project.cache}")},
            "mounted noexec",
        ),
        "no home": (
            {"OPKILN_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": "/nonexistent"},
            "no home folder",
        ),
        "a file": ({}, "is not writable"),
    }[trouble]

    done = finish(project.start(LOAD_ANSWER, TMPDIR=spare, **options))

    assert done.stdout == "3\n"
    assert message in done.stderr and f"builds go to {spare}/opkiln-" in done.stderr
    assert project.run(LOAD_ANSWER, TMPDIR=spare, **options) == "3"
    assert project.compiled() == ["answer.c"]


def test_a_warm_cache_needs_no_compiler_and_still_sees_an_edit(project):
    project.answer(4)
    project.write("answer.c", "#include <stdio.h>\n" + ANSWER)
    project.run(LOAD_ANSWER, CC=None)
    bare = {"CC": None, "PATH": "/nonexistent", "prefix": mounted("mount -t tmpfs none /usr/include")}
    bare["prefix"] = [
        shutil.which("env"),
        f"PATH={os.environ['PATH']}",
        *bare["prefix"],
        "env",
        "PATH=/nonexistent",
    ]

    assert project.run(LOAD_ANSWER, **bare) == "4"

    project.write("value.h", "#define VALUE 5\n")
    assert "no C compiler" in project.fail(LOAD_ANSWER, **bare)


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_a_wrapper_whose_compiler_is_gone_counts_as_no_compiler(project, family):
    project.wrapper("cc", "gcc" if family == "gcc" else os.path.basename(clang("clang")))
    project.answer(4).build()

    assert project.run(LOAD_ANSWER, PATH="/nonexistent") == "4"


def test_with_compiling_off_a_cold_load_says_why(project, monkeypatch):
    extension = project.answer()
    monkeypatch.setenv("OPKILN_JIT", "0")
    with pytest.raises(opkiln.UnavailableError, match=r"(?s)compiling is off.*no entry.*Unset OPKILN_JIT"):
        extension.load()
    assert not project.cache.exists()

    project.run(LOAD_ANSWER, OPKILN_JIT=1)
    assert extension.load().answer() == 1

    project.answer(2)
    with pytest.raises(opkiln.UnavailableError, match=r"cache: \S+value\.h changed"):
        extension.load()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "odd", ["a b", "$HOME$$", "#1", "a:b: c", 'it\'s "so"', "проект 项目", "[x]*?", "a,b=c;`d`", "\udcff"]
)
def test_paths_stay_text(project, monkeypatch, compiler, odd):
    monkeypatch.setenv("CC", "gcc" if compiler == "gcc" else clang("clang"))
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(project.folder / f"cache {odd}"))
    root = project.folder / odd
    write(root / f"src {odd}.c", ANSWER)

    def extension():
        return project.extension("odd", ["*.c"], root=root, include_dirs=[f"include {odd}"])

    for value in (1, 2):
        write(root / f"include {odd}" / "value.h", f"#define VALUE {value}\n")
        assert extension().load().answer() == value
        assert extension().status().origin == "cache"


@pytest.fixture(scope="module")
def locales(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locales")
    if subprocess.run(
        [program("localedef"), "-i", "de_DE", "-f", "ISO-8859-1", folder / "de_DE.latin1"]
    ).returncode:
        missing("the source of the German locale")
    return folder


@pytest.mark.parametrize("locale", ["C", "de_DE.latin1"])
def test_any_locale_will_do(project, locales, locale):
    options = {
        "LC_ALL": locale,
        "LANGUAGE": "de",
        "LOCPATH": locales,
        "PYTHONUTF8": 0,
        "PYTHONCOERCECLOCALE": 0,
    }
    root = project.folder / "größe 项目"
    write(root / "answer.c", "// größe 项目\n" + ANSWER)

    for value in (1, 2):
        write(root / "value.h", f"#define VALUE {value}\n")
        assert project.run(LOAD_ANSWER, cwd=root, **options) == str(value)

    write(root / "value.h", "#define VALUE oops /* größe */\n")
    assert re.search(
        "error: ('oops' undeclared|use of undeclared)", project.fail(LOAD_ANSWER, cwd=root, **options)
    )


def test_a_full_disk_is_named_and_a_retry_works_wherever_it_fills(project):
    project.answer(9)
    project.cache.mkdir()

    printed = project.run(
        """
        import os, subprocess, sys
        cache = os.environ["OPKILN_CACHE_DIR"]
        failures = 0
        for pages_free in range(0, 200, 2):
            with open(f"{cache}/filler", "wb") as file:
                file.truncate(0)
                os.posix_fallocate(file.fileno(), 0, (os.statvfs(cache).f_bavail - pages_free) * 4096)
            try:
                opkiln.Extension("answer", ["answer.c"], framework="ctypes").build()
                break
            except opkiln.BuildError as error:
                assert str(error).startswith("no space left on the disk of the cache"), error
                failures += 1
            assert not os.listdir(f"{cache}/v1/tmp") and not os.listdir(f"{cache}/v1/locks")
            assert subprocess.run([sys.executable, "-m", "opkiln", "cache", "verify"], capture_output=True).returncode == 0
        print(failures > 3, opkiln.load("answer", ["answer.c"], framework="ctypes").answer())
        """,
        prefix=mounted(f"mount -t tmpfs -o size=2m,mode=700 none {project.cache}"),
    )

    assert printed == "True 9"
