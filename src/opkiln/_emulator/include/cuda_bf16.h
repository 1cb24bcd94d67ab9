#pragma once

#include "cuda_fp16.h"

OPKILN_SMALL_FLOAT(__nv_bfloat16, __nv_bfloat162, bfloat16, opkiln::bfloat16)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
