"""Trust, size and the `opkiln cache` command."""

import errno
import json
import os
import shutil
import stat
import time

import pytest

import opkiln
from opkiln._cache import pruning
from opkiln._cache.store import Store
from tests.support import LOAD_ANSWER, output_of, wait_until, write


def modes(project):
    return {stat.S_IMODE(path.stat().st_mode) for path in (project.cache, *project.cache.rglob("*"))}


def listing(project):
    return json.loads(project.command("cache", "list", "--json").stdout)


def test_the_cache_is_private_whatever_the_umask(project):
    project.answer()

    project.run(f"import os; os.umask(0)\n{LOAD_ANSWER}")

    assert modes(project) == {0o700, 0o600}


@pytest.mark.parametrize("mode", [0o777, 0o1777])
@pytest.mark.parametrize("inner", [".", "v1"])
def test_a_cache_that_anyone_may_write_is_refused_even_when_warm(project, mode, inner):
    extension = project.answer()
    extension.build()

    (project.cache / inner).chmod(mode)

    with pytest.raises(opkiln.UnavailableError, match=r"any user may write.*chmod"):
        extension.load()


def test_a_strangers_cache_in_a_public_folder_is_refused(project, monkeypatch):
    project.cache.mkdir()
    project.folder.chmod(0o1777)
    if os.geteuid() == 0:
        os.chown(project.cache, 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)

    with pytest.raises(opkiln.UnavailableError, match="belongs to user"):
        project.answer().load()


def test_a_spare_folder_that_someone_has_prepared_is_not_used(project):
    project.answer()
    project.cache.touch()
    prepared = project.folder / f"opkiln-{os.geteuid()}"
    prepared.mkdir()
    prepared.chmod(0o777)
    spare_folders = f"""
        import opkiln._cache.location as location
        location._spare_folders = lambda: [{str(prepared)!r}]
        {LOAD_ANSWER}
    """

    assert "nowhere to build" in project.fail(spare_folders)
    assert list(prepared.iterdir()) == []


def test_a_cache_set_up_for_a_group_stays_open_to_the_group(project):
    project.answer()
    project.cache.mkdir()
    project.cache.chmod(0o2770)

    project.run(f"import os; os.umask(0o077)\n{LOAD_ANSWER}")

    assert modes(project) == {0o2770, 0o770, 0o660}


def test_the_cache_stays_within_its_size_and_keeps_what_was_used_last(project, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "200K")
    monkeypatch.setattr("opkiln._cache.store._USE_RESOLUTION_SECONDS", 0)
    favourite = project.extension("favourite", [project.write("favourite.c", "int f(void) { return 0; }")])

    for value in range(12):
        favourite.build()
        project.answer(value).build()
        assert sum(path.stat().st_size for path in project.cache.rglob("*") if path.is_file()) <= 200 * 1024

    assert project.compiled().count("favourite.c") == 1
    assert project.answer(11).status().origin == "cache"
    assert project.answer(0).status().origin == "build"


def test_a_limit_of_nothing_still_gives_a_result(project):
    project.answer(5)

    assert project.run(LOAD_ANSWER, OPKILN_CACHE_SIZE=0) == "5"


def test_clear_spares_a_running_process_a_build_in_flight_and_strangers_files(project):
    in_use = project.answer(4321)
    in_use.load()
    unused = project.answer(2).build()
    strangers = [
        write(path, "mine")
        for path in (
            project.cache / "notes.txt",
            project.cache / "v1/libraries/mine/file",
            project.cache / "v1/manifests/README",
            project.cache / "v1/tmp/mine",
            unused.with_name("mine.txt"),
        )
    ]
    project.write("late.c", "int answer(void);\nint late(void) { return answer() + 1; }")
    project.before_each_compile("touch held; while [ ! -e released ]; do sleep 0.02; done")
    builder = project.start("print(opkiln.load('answer', ['answer.c', 'late.c'], framework='ctypes').late())")
    wait_until((project.root / "held").exists)
    for path in project.cached("tmp/*"):
        os.utime(path, (0, 0))

    done = project.command("cache", "clear")

    (project.root / "released").touch()
    assert done.returncode == 0 and "in use" in done.stdout
    assert not unused.exists() and all(path.exists() for path in strangers)
    assert output_of(builder) == "3"
    assert in_use.ops.answer() == 4321 and os.path.exists(in_use._handle.hooks.published.library.path)


def test_what_a_killed_build_left_is_swept(project):
    project.answer()
    project.before_each_compile("kill -9 $PPID; exit 1")
    project.start(LOAD_ANSWER).communicate()
    leftovers = [*project.cached("tmp/*"), *project.cached("locks/*")]
    assert len(leftovers) == 2
    for path in leftovers:
        os.utime(path, (time.time() - 60,) * 2)

    project.command("cache", "prune")

    assert not any(path.exists() for path in leftovers)


def test_a_library_is_not_pruned_between_lookup_and_load(project, monkeypatch):
    from opkiln._load import registry

    extension = project.answer(7654)
    extension.build()
    resolve, calls = registry.resolve, []

    def resolve_then_prune(*arguments):
        calls.append(resolve(*arguments))
        if len(calls) == 1:
            pruning.prune(Store(str(project.cache)), 0)
        return calls[-1]

    monkeypatch.setattr(registry, "resolve", resolve_then_prune)

    assert extension.ops.answer() == 7654 and project.compiled() == ["answer.c"]


def test_list_prune_and_verify(project):
    assert listing(project)["entries"] == []
    library = project.answer().build()
    assert "answer  libraries" in project.command("cache", "list").stdout
    assert {entry["kind"] for entry in listing(project)["entries"]} >= {"libraries", "objects", "manifests"}
    assert project.command("cache", "verify").returncode == 0

    library.write_bytes(b"garbled")
    done = project.command("cache", "verify")
    assert done.returncode == 1 and str(library.parent) in done.stdout
    assert project.command("cache", "verify").returncode == 0

    assert project.command("cache", "prune").returncode == 0 and listing(project)["entries"]
    assert project.command("cache", "prune", "--size", "1").returncode == 0 and listing(project)["bytes"] == 0
    assert project.command("cache", "prune", "--size", "much").returncode == 2


@pytest.mark.parametrize("action", ["clear", "verify", "delete"])
def test_a_build_survives_upkeep_at_each_of_its_writes(project, monkeypatch, action):
    project.write("core.c", "int core(void) { return 40; }")
    project.write("core.h", '#include "core_export.h"\nCORE_API int core(void);')
    project.write("user.c", '#include "core.h"\nint user(void) { return core() + N; }')
    core = project.extension("core", ["core.c"], public_headers=["core.h"])
    store, replace, damaged, deleted = Store(str(project.cache)), os.replace, [], []

    def replace_amid_upkeep(source, target):
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            for step in (None, replace, None):
                if step:
                    step(source, target)
                elif action == "clear":
                    pruning.prune(store, 0)
                elif action == "verify":
                    damaged.extend(pruning.damaged(store))
                elif "/objects/" in str(target) and not deleted:
                    deleted.append(shutil.rmtree(project.cache))

    monkeypatch.setattr(os, "replace", replace_amid_upkeep)

    assert project.extension(
        "user", ["user.c"], depends=[core], defines={"N": len(action)}
    ).ops.user() == 40 + len(action)
    assert damaged == []


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE])
def test_a_write_to_a_folder_that_is_not_visible_yet_is_tried_again(project, monkeypatch, code):
    replace, refused = os.replace, set()

    def replace_on_the_second_try(source, target):
        if "/tmp/" not in os.path.relpath(target, project.cache) and target not in refused:
            refused.add(target)
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_on_the_second_try)

    assert project.answer(code + 9000).ops.answer() == code + 9000
    assert project.compiled() == ["answer.c"] and len(refused) >= 4
