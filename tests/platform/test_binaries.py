"""Changes to a library's file."""

import ctypes
import subprocess

from opkiln import _platform


def test_a_rename_changes_the_names_and_no_text_that_equals_them(project):
    project.write("old.c", "int one(void) { return 1; }")
    project.write("old.map", "V1 { global: one; };")
    project.write("user.c", 'int one(void);\nconst char *text(void) { return one() ? "libold.so" : ""; }')
    for command in (
        "cc -shared -fPIC old.c -Wl,-soname,libold.so,--version-script=old.map -o libold.so",
        "cc -shared -fPIC user.c -L. -lold -Wl,-rpath,$ORIGIN -o user.so",
    ):
        subprocess.run(command.split(), cwd=project.root, check=True)
    renamed = (project.root / "libold.so").rename(project.root / "libnew.so")

    for path in (renamed, project.root / "user.so"):
        with _platform.open_binary(str(path)) as binary:
            binary.rename({"libold.so": "libnew.so"})

    with _platform.open_binary(str(renamed)) as binary:
        assert binary.soname() == "libnew.so"
    text = ctypes.CDLL(project.root / "user.so").text
    text.restype = ctypes.c_char_p
    assert text() == b"libold.so"
