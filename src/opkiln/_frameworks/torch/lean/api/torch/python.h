// Python's C API alone. headers.py adds pybind11 to a source that names it.
#pragma once
#include <torch/csrc/python_headers.h>
#include <torch/types.h>

// The standard headers that pybind11 brings.
#include <cxxabi.h>
#include <forward_list>
#include <stack>
#include <valarray>
#include <version>
#if __cplusplus >= 202002L
#include <ranges>
#include <span>
#endif
