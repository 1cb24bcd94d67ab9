"""A private project, cache and pair of compilers that note what they compile."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import opkiln

COMPILERS = {"CC": os.environ.get("CC", "gcc"), "CXX": os.environ.get("CXX", "g++")}
ANSWER = '#include "value.h"\nint answer(void) { return VALUE; }\n'
LOAD_ANSWER = "print(opkiln.load('answer', ['answer.c'], framework='ctypes').answer())"


def clang(name="clang++"):
    return next(filter(None, map(shutil.which, (f"{name}-19", name))), None) or missing(name)


def program(name):
    return shutil.which(name) or missing(name)


def missing(what):
    import pytest

    (pytest.fail if os.environ.get("CI") else pytest.skip)(
        f"this machine lacks {what}; .ci/run shows how to get it"
    )


def python_module(name, value):
    """A Python module in plain C, which compiles in a moment."""
    return f"""
        #include <Python.h>
        static PyObject *answer(PyObject *self, PyObject *args) {{ return PyLong_FromLong({value}); }}
        static PyMethodDef methods[] = {{{{"answer", answer, METH_NOARGS, NULL}}, {{NULL, NULL, 0, NULL}}}};
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}", NULL, -1, methods}};
        PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModule_Create(&module); }}
    """


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "project"
        self.root.mkdir()
        self.cache = folder / "cache"
        self._log = folder / "compiled.log"
        self._hook = folder / "before-compile.sh"
        self._log.touch()
        self._hook.touch()
        self.environment = {
            "OPKILN_CACHE_DIR": str(self.cache),
            # Too small for a precompiled header, so none is made in the background.
            "OPKILN_CACHE_SIZE": "900M",
            "CC": self.wrapper("cc", COMPILERS["CC"]),
            "CXX": self.wrapper("cxx", COMPILERS["CXX"]),
        }

    def wrapper(self, name, compiler):
        script = f"""
            #!/bin/sh
            for word; do
              if [ "$previous" = -c ]; then
                source=$word
                echo "${{source##*/}}" >> {shlex.quote(str(self._log))}
                . {shlex.quote(str(self._hook))}
              fi
              previous=$word
            done
            exec {compiler} "$@"
        """
        path = write(self.folder / "bin" / name, script)
        path.chmod(0o755)
        return str(path)

    def use(self, family):
        """The compilers of "gcc" or "clang", whatever the suite was started with."""
        c, cxx = ("gcc", "g++") if family == "gcc" else (clang("clang"), clang())
        self.wrapper("cc", c), self.wrapper("cxx", cxx)

    def before_each_compile(self, shell):
        self._hook.write_text(textwrap.dedent(shell))

    def compiled(self):
        """The files compiled since this was last asked."""
        names = self._log.read_text().splitlines()
        self._log.write_text("")
        return sorted(names)

    def write(self, name, text):
        return write(self.root / name, text)

    def answer(self, value=1, **fields):
        self.write("answer.c", ANSWER)
        self.write("value.h", f"#define VALUE {value}\n")
        return self.extension("answer", ["answer.c"], **fields)

    def extension(self, name, sources=(), **fields):
        return opkiln.Extension(name, sources, **{"framework": "ctypes", "root": self.root, **fields})

    def spawn(self, argv, cwd=None, **environment):
        merged = os.environ | self.environment | environment
        return subprocess.Popen(
            list(map(str, argv)),
            cwd=cwd or self.root,
            env={name: str(value) for name, value in merged.items() if value is not None},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )

    def start(self, code, prefix=(), **options):
        return self.spawn(
            [*prefix, sys.executable, "-c", "import opkiln\n" + textwrap.dedent(code)], **options
        )

    def run(self, code, **options):
        """Runs code in a new process, and gives what it printed."""
        return output_of(self.start(code, **options))

    def fail(self, code, **options):
        """Runs code that must end in an exception, and gives its stderr."""
        done = finish(self.start(code, **options))
        assert done.returncode == 1, (done.returncode, done.stdout, done.stderr)
        return done.stderr

    def command(self, *arguments, **options):
        return finish(self.spawn([sys.executable, "-m", "opkiln", *arguments], **options))

    def cached(self, pattern):
        return sorted(path for path in (self.cache / "v1").glob(pattern) if not path.name.startswith("."))


def finish(process):
    stdout, stderr = process.communicate(timeout=800)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def output_of(process):
    done = finish(process)
    assert done.returncode == 0, (done.returncode, done.stdout, done.stderr)
    return done.stdout.strip()


REPOSITORY = Path(__file__).resolve().parent.parent
