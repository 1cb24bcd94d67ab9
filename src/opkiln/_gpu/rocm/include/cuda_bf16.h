#pragma once

#include "cuda_runtime_api.h"
#include "narrow_atomics.h"

// HIP's own code must see the wavefront's real size.
#pragma push_macro("warpSize")
#undef warpSize
#include <hip/hip_bf16.h>
#pragma pop_macro("warpSize")

// Macros, since sources and <opkiln/op.h> declare these names as structures.
#define __nv_bfloat16 __hip_bfloat16
#define __nv_bfloat162 __hip_bfloat162
using nv_bfloat16 = __hip_bfloat16;
using nv_bfloat162 = __hip_bfloat162;

OPKILN_ATOMIC_ADD(__hip_bfloat16)
OPKILN_ATOMIC_ADD(__hip_bfloat162)

#define __float2bfloat16_rn __float2bfloat16
#define __floats2bfloat162_rn(low, high) __float22bfloat162_rn(make_float2(low, high))
#define __float2bfloat162_rn(both) __bfloat162bfloat162(__float2bfloat16(both))
