#include <torch/extension.h>

torch::Tensor axpy_cuda(double a, torch::Tensor x, torch::Tensor y);

torch::Tensor axpy(double a, torch::Tensor x, torch::Tensor y) {
  TORCH_CHECK(x.sizes() == y.sizes() && x.device() == y.device(), "x and y must be alike");
#ifdef OPKILN_WITH_CUDA
  if (x.is_cuda()) return axpy_cuda(a, x.contiguous(), y.contiguous());
#endif
  return a * x + y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("axpy", &axpy); }
