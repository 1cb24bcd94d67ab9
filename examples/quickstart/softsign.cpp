// softsign.cpp
#include <torch/extension.h>

torch::Tensor softsign(torch::Tensor x) { return x / (1 + x.abs()); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("softsign", &softsign); }
