"""Forks, threads and signals at awkward moments. Every child has an alarm, so a hang is a failure."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import psutil
import pytest

import opkiln
from opkiln._base import threads
from tests.resolve.test_concurrency import HOLD, is_alive
from tests.support import finish, wait_until

PRELUDE = """
        import os, signal, sys, threading, time
        ext = opkiln.Extension("answer", ["answer.c"], framework="ctypes")
        def in_a_child(work):
            if not (child := os.fork()):
                signal.alarm(25)
                os._exit(work())
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize(
    ("event", "subject"),
    [
        ("exec", "registry.py"),
        ("exec", "runner.py"),
        ("subprocess.Popen", "answer.c"),
        ("ctypes.dlopen", "answer.so"),
    ],
)
def test_a_child_that_is_forked_in_the_middle_of_a_load_can_load(project, event, subject):
    project.answer(7)
    code = f"""{PRELUDE}
        reached = threading.Event()
        def dawdle(event, arguments):
            if event == {event!r} and {subject!r} in str(arguments[:2]) and not reached.is_set():
                reached.set()
                time.sleep(0.3)
        sys.addaudithook(dawdle)
        threading.Thread(target=ext.load).start()
        assert reached.wait(60)
        print(in_a_child(lambda: ext.ops.answer()), ext.ops.answer())
    """

    assert project.run(code) == "7 7"
    assert project.compiled() == ["answer.c"]


def test_a_child_that_is_forked_while_a_load_imports_the_framework_can_use_it(project):
    project.answer(7)
    code = f"""{PRELUDE}
        ext = opkiln.Extension("answer", ["answer.c"], framework="torch")
        threading.Thread(target=ext.load).start()
        while "torch._C" not in sys.modules:
            time.sleep(0.001)
        print(in_a_child(lambda: ext.load() and int(__import__("torch").ones(3).sum())))
    """

    assert project.run(code) == "3"


def test_a_signal_handler_may_load_what_its_own_thread_is_building(project):
    project.answer(7)
    project.before_each_compile("[ -e sent ] || { touch sent; kill -USR1 $PPID; " + HOLD + "; }")
    code = f"""{PRELUDE}
        def handle(*_):
            print(ext.ops.answer())
            open("released", "w").close()
        signal.signal(signal.SIGUSR1, handle)
        signal.alarm(25)
        print(ext.ops.answer())
    """

    assert project.run(code) == "7\n7"


def test_a_builder_that_waits_for_its_own_child_is_passed_over(project):
    project.answer(7)
    project.before_each_compile("[ -e sent ] || { touch sent; kill -USR1 $PPID; }")
    code = f"""{PRELUDE}
        from opkiln._cache import locks
        locks.HEARTBEAT_SECONDS, locks.PATIENCE_SECONDS = 0.1, 1
        signal.signal(signal.SIGUSR1, lambda *_: print(in_a_child(lambda: ext.ops.answer())))
        print(ext.ops.answer())
    """

    assert project.run(code) == "7\n7"


def test_a_hook_may_wait_for_a_thread_that_loads_another_extension(project):
    project.write("other.c", "int other(void) { return 81; }")
    extension, seen = project.answer(8101), []

    @extension.on_load
    def wait(ops):
        thread = threading.Thread(
            target=lambda: seen.append(project.extension("other", ["other.c"]).ops.other())
        )
        thread.start()
        thread.join(20)

    assert extension.ops.answer() == 8101 and seen == [81]


def test_a_thread_that_a_hook_waits_for_does_not_wait_for_that_hook_for_ever(project, monkeypatch):
    monkeypatch.setattr(threads, "PATIENCE_SECONDS", 0.3)
    extension, errors = project.answer(8102), []

    def use():
        with pytest.raises(opkiln.LoadError, match="Move that wait out of the hook") as caught:
            extension.ops.answer()
        errors.append(caught)

    @extension.on_load
    def wait(ops):
        thread = threading.Thread(target=use)
        thread.start()
        thread.join(20)

    assert extension.ops.answer() == 8102 and len(errors) == 1


@pytest.mark.parametrize(
    "ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 15)", "os.kill(os.getpid(), 9)"]
)
def test_compilers_end_with_the_program(project, ending):
    project.answer()
    project.before_each_compile("env -i sleep 600 & echo $$ $! > ids; mv ids held; wait")
    code = f"""{PRELUDE}
        threading.Thread(target=ext.load, daemon=True).start()
        while not os.path.exists("held"):
            time.sleep(0.01)
        {ending}
    """

    finish(project.start(code))

    def any_is_left():
        ids = map(int, (project.root / "held").read_text().split())
        try:
            return any(psutil.pid_exists(each) and is_alive(psutil.Process(each)) for each in ids)
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: not any_is_left(), 10)


@pytest.mark.parametrize("seed", range(3))
def test_a_soak_of_forks_signals_clearing_and_loads(project, seed):
    project.write("a.c", "int b(void);\nint value(void) { return V + b(); }")
    project.write("b.c", "int b(void) { return V; }")
    code = f"""
        import faulthandler, os, random, signal, threading, time
        from opkiln._cache import store, pruning
        faulthandler.dump_traceback_later(100, exit=True)
        random, children, outcomes, handling = random.Random({seed}), [], [], threading.Lock()
        def is_right():
            value = random.randrange(12)
            return opkiln.load("soak", ["a.c", "b.c"], framework="ctypes", defines={{"V": value}}).value() == 2 * value
        def load_often():
            outcomes.extend([is_right() for _ in range(12)])
        def clear_often():
            while any(thread.is_alive() for thread in loaders):
                pruning.prune(store.Store(os.environ["OPKILN_CACHE_DIR"]), 0)
                time.sleep(random.random() / 20)
        def handle(*_):
            if handling.acquire(blocking=False):
                try:
                    outcomes.append(is_right())
                except opkiln.LoadError as error:
                    assert "signal handler" in str(error)
                handling.release()
        signal.signal(signal.SIGALRM, handle)
        loaders = [threading.Thread(target=load_often) for _ in range(2)]
        for thread in (*loaders, threading.Thread(target=clear_often)):
            thread.start()
        for _ in range(8):
            time.sleep(random.random() / 20)
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(90)
                os._exit(not is_right())
            children.append(child)
            signal.setitimer(signal.ITIMER_REAL, random.random() / 10)
            outcomes.append(is_right())
            signal.setitimer(signal.ITIMER_REAL, 0)
        for thread in loaders:
            thread.join()
        print(set(outcomes), len(outcomes) >= 32, {{os.waitpid(child, 0)[1] for child in children}})
    """

    done = finish(project.start(code))

    assert (done.returncode, done.stdout) == (0, "{True} True {0}\n"), done.stderr
    assert "Traceback" not in done.stderr and "stopped responding" not in done.stderr


@pytest.mark.parametrize(("limit", "builds"), [(30, True), (8, True), (1, False)])
def test_a_limit_of_processes_is_heeded_or_named(project, limit, builds):
    for number in range(20):
        project.write(f"s{number}.c", f"int f{number}(void) {{ return {number}; }}")
    user = 54000 + limit
    code = f"""
        import os, resource, sys
        sys.path += {[str(Path(module.__file__).parents[1]) for module in (opkiln, psutil)]}
        import opkiln
        os.sched_getaffinity = lambda process: set(range(64))
        resource.setrlimit(resource.RLIMIT_NPROC, ({limit}, {limit}))
        print(opkiln.load("many", ["*.c"], framework="ctypes").f19())
    """
    # The limit binds neither root nor a user with the rights to raise it, and this one may only read anything.
    as_user = ["setpriv", f"--reuid={user}", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    os.chmod(project.folder, 0o755)

    done = subprocess.run(
        [*as_user, sys.executable, "-B", "-c", textwrap.dedent(code)],
        cwd=project.root,
        env={"PATH": "/usr/bin", "OPKILN_CACHE_DIR": str(project.cache)},
        capture_output=True,
        text=True,
    )

    assert done.stdout == "19\n" if builds else "ulimit -u" in done.stderr.splitlines()[-1], done.stderr


def test_a_long_build_inside_a_distributed_job_names_the_cure(project):
    project.answer(7)
    project.before_each_compile("sleep 1.5")
    code = f"""{PRELUDE}
        import torch.distributed
        torch.distributed.init_process_group("gloo", f"file://{{os.getcwd()}}/store", world_size=1, rank=0)
        print(ext.ops.answer())
    """

    done = finish(project.start(code, GLOO_SOCKET_IFNAME="lo"))

    assert done.stdout == "7\n" and "Call ext.load() on every rank" in done.stderr
