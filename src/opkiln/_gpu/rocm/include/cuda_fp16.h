#pragma once

#include "cuda_runtime_api.h"
#include "narrow_atomics.h"

// HIP's own code must see the wavefront's real size.
#pragma push_macro("warpSize")
#undef warpSize
#include <hip/hip_fp16.h>
#pragma pop_macro("warpSize")

OPKILN_ATOMIC_ADD(__half)
OPKILN_ATOMIC_ADD(__half2)
