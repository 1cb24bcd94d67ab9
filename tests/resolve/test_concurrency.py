"""Many processes and threads, some of which die."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import opkiln
from opkiln._platform import resources
from tests.support import ANSWER, LOAD_ANSWER, finish, output_of, wait_until, write

HOLD = "touch held; while [ ! -e released ]; do sleep 0.02; done"
WITHOUT_LOCKS = """
import errno, fcntl
def refuse(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = refuse
"""


def start_held(project, code=LOAD_ANSWER, **options):
    """A builder that stays in its compiler until `release`."""
    project.before_each_compile(HOLD)
    builder = project.start(code, **options)
    wait_until((project.root / "held").exists)
    project.before_each_compile("")
    return builder


def release(project):
    (project.root / "released").touch()


def start_waiters(project, count, code=LOAD_ANSWER):
    waiters = [project.start(code) for _ in range(count)]
    for waiter in waiters:
        assert "waiting for" in waiter.stderr.readline()
    return waiters


def test_a_killed_builder_holds_no_one_up(project):
    project.answer()
    builder = start_held(project)
    (waiter,) = start_waiters(project, 1)

    builder.kill()

    assert output_of(waiter) == project.run(LOAD_ANSWER) == "1"
    finish(builder)


def test_a_child_forked_during_a_build_does_not_keep_its_lock(project):
    project.answer()
    code = f"""
        import os, threading, time
        threading.Thread(target=lambda: {LOAD_ANSWER}).start()
        while not os.path.exists("held"):
            time.sleep(0.01)
        if os.fork() == 0:
            open("forked", "w").close()
        time.sleep(600)
    """
    builder = start_held(project, code)
    wait_until((project.root / "forked").exists)

    builder.kill()
    psutil.Process(builder.pid).wait()

    done = finish(project.start(LOAD_ANSWER))
    os.killpg(builder.pid, signal.SIGKILL)
    assert done.stdout == "1\n" and "waiting" not in done.stderr


def test_a_stopped_builder_is_not_waited_for_forever(project):
    project.answer()
    builder = start_held(project)
    builder.send_signal(signal.SIGSTOP)

    done = finish(
        project.start(f"import opkiln._cache.locks as locks; locks.PATIENCE_SECONDS = 1\n{LOAD_ANSWER}")
    )

    assert done.stdout == "1\n" and "has stopped responding" in done.stderr
    release(project)
    builder.send_signal(signal.SIGCONT)
    assert output_of(builder) == "1"


def test_eight_cold_processes_compile_once_and_say_whom_they_wait_for(project):
    project.answer(8)
    builder = start_held(project)
    waiters = [project.start(LOAD_ANSWER) for _ in range(7)]
    for waiter in waiters:
        assert re.search(f"waiting for process {builder.pid} on .*building answer", waiter.stderr.readline())

    release(project)

    assert [output_of(process) for process in (builder, *waiters)] == ["8"] * 8
    assert project.compiled() == ["answer.c"]
    assert project.cached("locks/*") == project.cached("tmp/*") == []


def test_eight_processes_all_see_the_one_compile_error(project):
    project.answer("no_such_name")
    builder = start_held(project)
    waiters = start_waiters(project, 7)

    release(project)

    for process in (builder, *waiters):
        assert re.search(r"BuildError: .*error: .*'no_such_name'", finish(process).stderr)
    assert project.compiled() == ["answer.c"]


def test_a_waiter_whose_header_was_mended_does_not_take_the_old_error(project):
    project.answer("no_such_name")
    project.before_each_compile(f'gcc "$@"; {HOLD}; exit 1')
    builder = project.start(LOAD_ANSWER)
    wait_until((project.root / "held").exists)
    project.before_each_compile("")
    project.answer(2)
    (waiter,) = start_waiters(project, 1)

    release(project)

    assert output_of(waiter) == "2"
    assert "no_such_name" in finish(builder).stderr


def test_eight_threads_compile_once_and_load_once(project):
    project.write(
        "a.c",
        """
        static int loads;
        __attribute__((constructor)) static void count(void) { loads++; }
        int threads_loads(void) { return loads; }
        """,
    )
    barrier = threading.Barrier(8)

    def use(_):
        barrier.wait()
        return project.extension("threaded", ["a.c"]).ops.threads_loads

    with ThreadPoolExecutor(8) as pool:
        functions = list(pool.map(use, range(8)))

    assert len(set(map(id, functions))) == 1 and functions[0]() == 1
    assert project.compiled() == ["a.c"]


def test_two_projects_of_one_name_each_run_their_own_code(project):
    roots = [project.folder / f"project{value}" for value in (1, 2)]
    for value, root in enumerate(roots, 1):
        write(root / "answer.c", ANSWER)
        write(root / "value.h", f"#define VALUE {value}\n")

    processes = [project.start(LOAD_ANSWER, cwd=root) for root in roots * 2]

    assert list(map(output_of, processes)) == ["1", "2", "1", "2"]
    first, second = (project.extension("answer", ["answer.c"], root=root).load() for root in roots)
    assert (first.answer(), second.answer()) == (1, 2)


def test_unrelated_extensions_do_not_wait_for_each_other(project):
    project.answer()
    builder = start_held(project)
    project.write("other.c", "int other(void) { return 2; }")

    assert project.extension("other", ["other.c"]).ops.other() == 2

    assert builder.poll() is None
    release(project)
    assert output_of(builder) == "1"


def test_without_locks_results_are_right(project):
    project.answer(4)

    processes = [project.start(WITHOUT_LOCKS + LOAD_ANSWER) for _ in range(6)]

    assert list(map(output_of, processes)) == ["4"] * 6
    project.compiled()
    assert project.run(LOAD_ANSWER) == "4" and project.compiled() == []


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("whole_group", [True, False])
def test_ctrl_c_stops_the_compilers_and_leaves_nothing(project, jobs, whole_group):
    for name in "abc":
        project.write(f"{name}.c", "")
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        opkiln.load("three", ["*.c"], framework="ctypes")
    """
    project.before_each_compile('trap "" INT; sh -c "touch held; sleep 600"')
    builder = project.start(code, OPKILN_JOBS=jobs)
    wait_until((project.root / "held").exists)
    family = psutil.Process(builder.pid).children(recursive=True)

    (os.killpg if whole_group else os.kill)(builder.pid, signal.SIGINT)

    assert finish(builder).stderr.endswith("KeyboardInterrupt\n")
    wait_until(lambda: not any(is_alive(process) for process in family), 10)
    # The notes have the digests of the compiler's programs.
    assert {path.parent.name for path in project.cache.rglob("*") if path.is_file()} <= {"notes"}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_first_error_stops_the_other_compiles(project, monkeypatch):
    monkeypatch.setenv("OPKILN_JOBS", "2")
    project.write("bad.c", "oops")
    project.write("slow.c", "")
    project.before_each_compile("case $source in *slow.c) sleep 2000;; esac")

    with pytest.raises(opkiln.BuildError, match=r"bad\.c:1"):
        project.extension("both", ["*.c"]).load()


def test_a_compiler_killed_for_memory_is_tried_again_alone(project, monkeypatch, caplog):
    monkeypatch.setenv("OPKILN_JOBS", "2")
    project.write("hungry.c", "int hungry(void) { return 1; }")
    project.write("other.c", "int other(void) { return 2; }")
    project.before_each_compile(
        """
        case $source in
          *other.c) touch running; sleep 1; gcc "$@"; rm running; exit 0;;
          *) if [ ! -e killed ]; then
               while [ ! -e running ]; do sleep 0.02; done
               touch killed; kill -9 $$
             fi
             [ ! -e running ] || exit 1;;
        esac
        """
    )

    assert project.extension("starved", ["*.c"]).ops.hungry() == 1

    assert project.compiled() == ["hungry.c", "hungry.c", "other.c"]
    assert "killed for memory" in caplog.text


def test_a_compiler_that_never_has_enough_memory_is_named_as_such(project):
    project.write("a.cpp", '#include <regex>\nstd::regex pattern("a");')
    project.before_each_compile("ulimit -v 100000")

    with pytest.raises(opkiln.BuildError, match=r"^the compiler ran out of memory"):
        project.extension("a", ["a.cpp"]).load()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000", "job/step/memory.max": "max"}
            | {
                "job/memory.max": "5000",
                "job/memory.current": "3000",
                "job/memory.stat": "inactive_file 500",
            },
        ),
        (
            "2:cpu,cpuacct:/job\n1:memory:/job",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "100000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}
            | {"memory/memory.limit_in_bytes": "4000", "memory/memory.usage_in_bytes": "1500"},
        ),
    ],
)
def test_jobs_fit_the_control_group(tmp_path, monkeypatch, membership, files):
    from opkiln._base.settings import read_settings
    from opkiln._builder.runner import job_count

    for name, text in files.items():
        write(tmp_path / name, text)
    monkeypatch.setattr(resources, "_MEMBERSHIP", write(tmp_path / "membership", membership))
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)

    assert (resources.cores(), resources.free_memory()) == (1, 2500)

    monkeypatch.setattr(resources, "cores", lambda: 64)
    settings = read_settings()._replace(jobs=None)
    assert [job_count(settings, memory) for memory in (10, 1000, 9000)] == [64, 2, 1]


def test_a_thread_may_build_after_the_main_thread_has_ended(project):
    project.answer(6)
    project.write("other.c", "")
    load = "print(opkiln.load('two', ['*.c'], framework='ctypes').answer())"

    assert (
        project.run(
            f"import threading as t; t.Thread(target=lambda: (t.main_thread().join(), {load})).start()",
            OPKILN_JOBS=2,
        )
        == "6"
    )


def test_a_compile_error_is_shown_although_sigchld_is_ignored(project):
    project.answer("no_such_name")

    assert "no_such_name" in project.fail(
        f"import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n{LOAD_ANSWER}"
    )
