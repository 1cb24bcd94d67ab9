"""Hooks, status, pickling and siblings."""

import functools
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import opkiln
from tests.support import finish

UNIQUE = iter(range(10_000, 20_000))  # equal libraries share their hooks' state within a process


def test_hooks_run_once_in_order_may_use_ops_and_run_again_for_a_new_build(project):
    value, seen = next(UNIQUE), []
    extension = project.answer(value)

    @extension.on_load
    def first(ops):
        seen.append(("first", extension.ops.answer()))

    extension.on_load(lambda ops: seen.append(("second", ops.answer())))
    extension.on_load(lambda ops: seen.append(("third", ops.answer())))
    assert seen == [] and callable(first)

    extension.ops.answer(), extension.load()
    extension.on_load(functools.partial(lambda label, ops: seen.append((label, ops.answer())), "late"))
    assert seen == [(label, value) for label in ("first", "second", "third", "late")]

    project.answer(edited := next(UNIQUE))
    extension.load()
    assert seen[4:] == [(label, edited) for label in ("first", "second", "third", "late")]


def test_no_thread_sees_an_operator_before_the_hooks_finish(project):
    extension = project.answer(next(UNIQUE))
    inside, finished = threading.Event(), []

    @extension.on_load
    def slow(ops):
        ops.answer()
        inside.set()
        time.sleep(0.5)
        finished.append(True)

    def use():
        inside.wait()
        extension.ops.answer()
        return len(finished)

    with ThreadPoolExecutor(4) as pool:
        users = [pool.submit(use) for _ in range(4)]
        extension.load()

    assert [user.result() for user in users] == [1] * 4


def test_a_failed_hook_surfaces_and_a_retry_skips_the_finished_ones(project):
    extension, seen = project.answer(next(UNIQUE)), []
    extension.on_load(lambda ops: seen.append("good"))

    @extension.on_load
    def flaky(ops):
        seen.append("flaky")
        if len(seen) < 4:
            raise KeyError("not yet")

    for _ in range(2):
        with pytest.raises(KeyError, match="not yet"):
            extension.ops.answer()
    extension.ops.answer()

    assert seen == ["good", "flaky", "flaky", "flaky"]


def test_an_attribute_error_in_a_hook_is_not_taken_for_a_missing_operator(project):
    extension = project.answer(next(UNIQUE))
    extension.on_load(lambda ops: None.missing)

    with pytest.raises(AttributeError, match="'NoneType' object has no attribute 'missing'"):
        extension.ops.answer()


def test_hooks_that_load_each_other_from_two_threads_do_not_deadlock(project):
    extensions = []
    for name in "ab":
        project.write(f"{name}.c", f"int f(void) {{ return {next(UNIQUE)}; }}")
        extensions.append(project.extension(name, [f"{name}.c"]))
    a, b = extensions
    seen, barrier = [], threading.Barrier(2)
    a.on_load(lambda ops: seen.append(b.ops.f()))
    b.on_load(lambda ops: seen.append(a.ops.f()))

    with ThreadPoolExecutor(2) as pool:
        values = list(
            pool.map(lambda extension: (barrier.wait(), extension.ops.f())[1], extensions, timeout=60)
        )

    assert sorted(seen) == values


def test_a_fork_during_another_threads_hook_does_not_deadlock(project):
    project.answer(5)

    printed = project.run(
        """
        import os, signal, threading
        ext = opkiln.Extension("answer", ["answer.c"], framework="ctypes")
        parent, inside, forked = os.getpid(), threading.Event(), threading.Event()
        @ext.on_load
        def hook(ops):
            if os.getpid() == parent:
                inside.set()
                forked.wait()
            print("hook", flush=True)
        threading.Thread(target=ext.load).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(ext.ops.answer())
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        forked.set()
        """
    )

    assert printed.split() == ["hook", "5", "hook"]


def test_a_reloaded_module_shares_the_library_and_its_hooks_run_once(project):
    project.answer(6)
    project.write(
        "package.py",
        """
        import opkiln
        ext = opkiln.Extension("answer", ["answer.c"], framework="ctypes")
        @ext.on_load
        def register(ops):
            print("registered")
        ext.on_load(lambda ops: print("lambda"))
        """,
    )

    printed = project.run(
        """
        import importlib, package
        first = package.ext.ops.answer
        print(importlib.reload(package).ext.ops.answer is first)
        """
    )

    assert printed.split() == ["registered", "lambda", "True"]


def test_an_extension_survives_spawn_with_its_hooks(project):
    project.answer(7)
    script = project.write(
        "main.py",
        """
        import ctypes, multiprocessing, opkiln
        def as_text(ops):
            ops.answer.errcheck = lambda result, *_: f"got {result}"
        def use(ext, ops):
            return ext.ops.answer(), ops.answer()
        if __name__ == "__main__":
            ext = opkiln.Extension("answer", ["answer.c"], framework="ctypes")
            ext.on_load(as_text)
            ext.load()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(use, [ext, ext.ops]))
        """,
    )

    assert project.command("run", script).stdout.strip() == "('got 7', 'got 7')"
    assert project.compiled() == ["answer.c"]


def test_status_answers_without_building_or_loading(project, monkeypatch):
    extension = project.answer(next(UNIQUE))
    status = extension.status()
    assert (status.available, status.reasons, status.origin) == (True, (), "build")
    assert not project.cache.exists()

    path = extension.build()
    assert extension.status().origin == "cache"
    with open("/proc/self/maps", "rb") as maps:
        assert bytes(path) not in maps.read()

    monkeypatch.setenv("CC", "no-such-compiler")
    status = project.answer(next(UNIQUE)).status()
    assert not status and status.origin is None and "no-such-compiler" in status.reasons[0]
    assert "does not exist" in project.extension("a", ["absent.c"]).status().reasons[0]


def test_status_after_a_load_says_where_the_library_came_from(project):
    extension = project.answer(next(UNIQUE))
    extension.load(), extension.load()

    assert extension.status().origin == "build"


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_a_framework_that_is_not_installed_is_unavailable(project, framework):
    project.answer()
    code = f"""
        import sys
        sys.path[:] = [folder for folder in sys.path if "site-packages" not in folder]
        ext = opkiln.Extension("answer", ["answer.c"], framework="{framework}")
        print(ext.status().reasons[0])
        ext.load()
    """

    done = finish(project.start(code))

    assert f"{framework} is not installed" in done.stdout
    assert f"UnavailableError: {framework} is not installed" in done.stderr


def test_siblings_live_side_by_side_and_merge_their_mappings(project):
    project.write("a.c", "int f(void) { return HEAD * 10 + KEPT; }")
    base = project.extension("kernel", ["a.c"], defines={"HEAD": 1, "KEPT": 2}, cflags=["-DUNUSED"])
    base.on_load(lambda ops: pytest.fail("a sibling has no hooks") if ops.f() != 12 else None)

    sibling = base.specialize("d6", defines={"HEAD": 6}, cflags=[])

    assert (sibling.name, sibling.ops.f(), base.ops.f()) == ("kernel_d6", 62, 12)
    assert sibling == project.extension("kernel_d6", ["a.c"], defines={"HEAD": 6, "KEPT": 2})
    assert base.specialize("d6", defines={"HEAD": 6}, cflags=[]) is sibling
    assert base.specialize("d6", defines={"HEAD": 7}).ops.f() == 72
    with pytest.raises(opkiln.DeclarationError, match="Did you mean 'defines'"):
        base.specialize("d6", define={})


def test_hooks_of_one_name_all_run_and_one_defined_again_does_not(project):
    extension, seen = project.answer(next(UNIQUE)), []

    class Recorder:
        def hook(self, ops):
            seen.append(self)

    recorders = [Recorder(), Recorder()]
    for recorder in (*recorders, recorders[0]):
        extension.on_load(recorder.hook)
    for label in "xy":
        extension.on_load(lambda ops, label=label, seen=seen: seen.append(label))
    for _ in range(2):  # as when a notebook's cell is run again
        exec("@extension.on_load\ndef cell(ops): seen.append('cell')", {"extension": extension, "seen": seen})
    extension.load()
    equal = project.extension("answer", ["answer.c"])
    equal.on_load(lambda ops: seen.extend(["another lambda"]))
    equal.load()

    assert seen == [*recorders, "x", "y", "cell", "another lambda"]


def test_a_hook_whose_body_would_never_run_is_refused(project):
    async def later(ops):
        pass

    with pytest.raises(opkiln.DeclarationError, match="needs a plain function"):
        project.answer().on_load(later)


def test_a_hook_that_raised_is_replaced_by_its_new_definition(project):
    extension, seen = project.answer(next(UNIQUE)), []
    cell = "@extension.on_load\ndef register(ops): seen.append({})"
    exec(cell.format("oops"), {"extension": extension, "seen": seen})
    with pytest.raises(NameError):
        extension.load()

    exec(cell.format("'mended'"), {"extension": extension, "seen": seen})
    extension.load()

    assert seen == ["mended"]


def test_two_names_for_one_library_both_wait_for_their_shared_hook(project):
    path, started, finished = project.answer().build(), threading.Event(), []
    copy = shutil.copy(path, project.root / "copy.so")
    first, second = (project.extension(name, library=copy) for name in ("first", "second"))

    def slow(ops):
        started.set()
        time.sleep(0.3)
        finished.append(True)

    first.on_load(slow), second.on_load(slow)
    threading.Thread(target=first.load).start()
    started.wait()

    assert second.ops.answer() == 1 and finished == [True]
