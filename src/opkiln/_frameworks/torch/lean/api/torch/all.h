// The part of torch/all.h that nearly every operator needs. headers.py adds the rest by name.
#pragma once
#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/grad_mode.h>
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>

// Standard headers are never left out, since they add overloads silently.
#include <queue>
#include <stack>
