"""Each figure comes from a new process, beside its peer's from the same run."""

import compileall
import json
import os
import subprocess
import sys
import textwrap

import opkiln
from tests.support import REPOSITORY

# An editable install has no bytecode, while the peers' was written when pip installed them.
compileall.compile_dir(os.path.dirname(opkiln.__file__), quiet=1)

_NOT_INHERITED = ("OPKILN_", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "TORCH_EXTENSIONS_DIR")
_RATIOS = REPOSITORY / "build/ratios.json"
_titles = []


def read_ratios():
    """The latest of each case, by heading and row."""
    return json.loads(_RATIOS.read_text()) if _RATIOS.exists() else {}


def environment(scratch, **extra):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return kept | {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "OPKILN_CACHE_DIR": f"{scratch}/opkiln",
        "TORCH_EXTENSIONS_DIR": f"{scratch}/torch",
        "PADDLE_EXTENSION_DIR": f"{scratch}/paddle",
        "TORCH_NO_COMPILER_WRAPPER": "1",
        **extra,
    }


def measure(code, scratch, cwd=None, **extra):
    """Runs `code`, whose last line of output is JSON."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=environment(scratch, **extra),
        cwd=cwd or scratch,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def show(case, unit, peer, ours, target):
    """`peer / ours` should reach `target`."""
    ratio = peer / ours
    ratios = read_ratios()
    ratios.setdefault(_titles[-1], {})[case] = ratio
    _RATIOS.parent.mkdir(exist_ok=True)
    _RATIOS.write_text(json.dumps(ratios, indent=1))
    verdict = "" if ratio >= target else "  missed"
    print(
        f"  {case:<44}{peer:>10.3g}{ours:>10.3g} {unit:<4}{ratio:>7.2f}x  target {target:g}x{verdict}",
        flush=True,
    )


def heading(title, peer):
    _titles.append(title)
    print(f"{title:<46}{peer:>10}{'opkiln':>10}", flush=True)
