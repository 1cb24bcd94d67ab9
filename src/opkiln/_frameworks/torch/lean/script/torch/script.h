// torch/script.h without the TorchScript compiler. headers.py adds the rest by name.
#pragma once
#include <ATen/core/op_registration/op_registration.h>
#include <torch/csrc/api/include/torch/types.h>
#include <torch/csrc/autograd/InferenceMode.h>
#include <torch/csrc/autograd/grad_mode.h>
#include <torch/custom_class.h>

// Standard headers are never left out, since they add overloads silently.
#include <fstream>
#include <stack>
