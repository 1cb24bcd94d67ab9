// Stands in for some 1,600 headers that declare the kernels in at::native and at::meta.
#pragma once
#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <c10/core/QScheme.h>
#include <c10/util/Deprecated.h>

#include <bitset>
