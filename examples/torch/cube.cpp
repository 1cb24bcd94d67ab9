#include <ATen/core/Tensor.h>
#include <torch/library.h>

at::Tensor cube(const at::Tensor& x) { return x.mul(x).mul(x); }

// torch 2.10's own macro would not expand the name.
#define NAMED_LIBRARY(name, m) TORCH_LIBRARY(name, m)

NAMED_LIBRARY(TORCH_EXTENSION_NAME, m) { m.def("cube(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(TORCH_EXTENSION_NAME, CPU, m) { m.impl("cube", cube); }
