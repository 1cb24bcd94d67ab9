"""An extension takes no top-level module name, and each build has a name of its own."""

import pickle
import sys

import pytest

import opkiln
from tests.support import python_module, write

BOUND_CLASS = """
    #include <pybind11/pybind11.h>
    namespace py = pybind11;
    struct {name} {{ int value; }};
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{
      py::class_<{name}>(m, "Box" {options})
          .def(py::init<int>())
          .def("get", [](const {name} &box) {{ return box.value + {offset}; }})
          .def(py::pickle([](const {name} &box) {{ return py::make_tuple(box.value); }},
                          [](py::tuple state) {{ return {name}{{state[0].cast<int>()}}; }}));
    }}
"""


def test_an_extension_named_like_a_module_harms_neither(project):
    for name in ("json", "utils", "colorsys"):
        project.write(f"{name}.c", python_module(name, 1))
    project.write("utils.py", "MINE = True")

    printed = project.run(
        """
        import json, sys
        answers = [opkiln.load(name, [f"{name}.c"], framework="torch").answer() for name in ("json", "utils", "colorsys")]
        print(answers, sys.modules["json"] is json, {"utils", "colorsys"} & set(sys.modules))
        import colorsys, utils
        print(utils.MINE, colorsys.ONE_SIXTH > 0, json.dumps(1), "torch.utils.cpp_extension" in sys.modules)
        """
    )

    assert printed.splitlines() == ["[1, 1, 1] True set()", "True True 1 False"]


def test_two_projects_and_an_edit_each_give_their_own_module(project):
    def load(folder, value):
        write(project.folder / folder / "a.c", python_module("same", value))
        return opkiln.load("same", ["a.c"], framework="torch", root=project.folder / folder)

    first, second, edited = load("first", 1), load("second", 2), load("first", 3)

    assert (first.answer(), second.answer(), edited.answer()) == (1, 2, 3)
    assert "same" not in sys.modules


def test_a_module_that_spells_its_own_name_still_loads(project):
    project.write("a.c", python_module("spelled", 4))

    assert project.extension("declared", ["a.c"], framework="torch").ops.answer() == 4


def test_a_bound_class_pickles_across_builds_and_a_second_binding_is_an_error(project):
    def load(name, options, offset):
        project.write("box.cpp", BOUND_CLASS.format(name=name, options=options, offset=offset))
        return project.extension("boxes", ["box.cpp"], framework="torch", cflags=["-O0"]).load()

    saved = pickle.dumps(load("Global", "", 10).Box(1))
    assert pickle.loads(saved).get() == 11

    with pytest.raises(
        opkiln.LoadError, match=r"Restart the process, or bind the class with py::module_local"
    ):
        load("Global", "", 20)

    load("Global", ", py::module_local()", 30)
    assert pickle.loads(saved).get() == 31
