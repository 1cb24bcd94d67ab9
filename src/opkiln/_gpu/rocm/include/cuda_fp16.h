#pragma once

#include "cuda_runtime_api.h"

// HIP's own code must see the wavefront's real size.
#pragma push_macro("warpSize")
#undef warpSize
#include <hip/hip_fp16.h>
#pragma pop_macro("warpSize")
