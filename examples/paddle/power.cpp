#include "paddle/extension.h"

using paddle::Tensor;

// Gives x to the power of `exponent`, and its slope.
std::vector<Tensor> Forward(const Tensor& x, float exponent) {
  auto y = paddle::empty_like(x), slope = paddle::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) {
    y.data<float>()[i] = std::pow(x.data<float>()[i], exponent);
    slope.data<float>()[i] = exponent * std::pow(x.data<float>()[i], exponent - 1);
  }
  return {y, slope};
}

std::vector<Tensor> Backward(const Tensor& slope, const Tensor& grad) { return {paddle::multiply(slope, grad)}; }

std::vector<std::vector<int64_t>> Shapes(const std::vector<int64_t>& x) { return {x, x}; }
std::vector<paddle::DataType> Types(paddle::DataType x) { return {x, x}; }
std::vector<std::vector<int64_t>> GradShapes(const std::vector<int64_t>& slope, const std::vector<int64_t>&) {
  return {slope};
}
std::vector<paddle::DataType> GradTypes(paddle::DataType slope, paddle::DataType) { return {slope}; }

PD_BUILD_OP(power_and_slope)
    .Inputs({"X"})
    .Outputs({"Y", "Slope"})
    .Attrs({"exponent: float"})
    .SetKernelFn(PD_KERNEL(Forward))
    .SetInferShapeFn(PD_INFER_SHAPE(Shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(Types));

PD_BUILD_GRAD_OP(power_and_slope)
    .Inputs({"Slope", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(Backward))
    .SetInferShapeFn(PD_INFER_SHAPE(GradShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(GradTypes));
