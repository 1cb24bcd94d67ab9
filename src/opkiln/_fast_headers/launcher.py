"""`python launcher.py COMPILER FLAG...` compiles a slice of a C++ source for CMake, or runs the command as it is."""

from __future__ import annotations

import json
import os
import sys

if __name__ == "__main__":
    # The project's own commands inherit the environment, so PYTHONPATH must not say where opkiln is.
    sys.path.insert(0, os.path.abspath(os.path.join(__file__, *[os.pardir] * 3)))
    from opkiln._fast_headers.cmake import SETTINGS, compile_for_cmake

    sys.exit(compile_for_cmake(json.loads(os.environ[SETTINGS]), sys.argv[1:]))
