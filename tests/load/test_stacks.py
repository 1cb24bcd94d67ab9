"""Looking at other threads while garbage is collected. Each threshold moves the collection to another allocation."""

import pytest

PRELUDE = """
        import gc, os, signal, threading, time
        from opkiln._base import forks, threads
        signal.alarm(60)
        def leave_garbage(thing, threshold):
            gc.collect()
            circle = [thing]
            circle.append(circle)
            gc.set_threshold(threshold)
"""
LOOKS = {
    "heartbeat": "threads.is_elsewhere(other.ident)",
    "waiter": "with threads.exclusive('testing'): pass",
    "fork": "os.waitpid(os.fork() or os._exit(0), 0)",
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_collection_during_a_look_does_not_freeze_the_interpreter(project, look):
    code = f"""{PRELUDE}
        def hold():
            with threads.exclusive("testing"):
                inside.set()
                time.sleep(0.02)
        gc.freeze()
        for threshold in range(1, 30):
            inside = threading.Event()
            (other := threading.Thread(target=hold)).start()
            inside.wait()
            leave_garbage(threading.local(), threshold)  # freeing it takes the lock on the list of threads
            {LOOKS[look]}
            gc.set_threshold(700)
            other.join()
        print(gc.isenabled())
    """

    assert project.run(code) == "True"


def test_a_thread_may_end_while_its_stack_is_read(project):
    code = f"""{PRELUDE}
        def descend(depth):
            return descend(depth - 1) if depth else (at_bottom.set(), may_end.wait())
        class EndsTheThread:
            def __del__(self):
                may_end.set()
                other.join()
        gc.freeze()
        safe = set()
        for threshold in range(20, 60):
            at_bottom, may_end = threading.Event(), threading.Event()
            (other := threading.Thread(target=descend, args=(800,))).start()
            at_bottom.wait()
            leave_garbage(EndsTheThread(), threshold)
            forks._await_a_safe_moment()
            safe.add(forks._forking == [threading.get_ident()])
            forks._let_others_go_on()
            gc.set_threshold(700)
            gc.collect()
        print(safe, threading.active_count())
    """

    assert project.run(code) == "{True} 1"


def test_a_look_leaves_the_collector_as_it_was(project):
    code = f"""{PRELUDE}
        import contextlib, sys
        gc.disable()
        print(threads.is_elsewhere(threading.get_ident()), gc.isenabled())
        gc.enable()
        sys.addaudithook(lambda event, arguments: event == "sys._current_frames" and 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            print(threads.is_elsewhere(threading.get_ident()))
        print(gc.isenabled())
    """

    assert project.run(code) == "False False\nTrue"
