// paddle/extension.h without the IR's pass framework and pybind11. See the adapter for who gets it.
#pragma once
#define CPP_STANDARD __cplusplus
#ifndef CUSTOM_OP_WITH_SPMD
#define CUSTOM_OP_WITH_SPMD
#endif

#include "paddle/phi/api/all.h"

#include "paddle/common/ddim.h"
#include "paddle/common/exception.h"
#include "paddle/common/layout.h"
#include "paddle/fluid/platform/init_phi.h"

// These come with Python.h, and silently add overloads such as abs(double).
#include <math.h>
#include <stdlib.h>
