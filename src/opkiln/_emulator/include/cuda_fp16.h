#pragma once

#include "emulator/small_floats.h"

OPKILN_SMALL_FLOAT(__half, __half2, half, opkiln::half)
using half = __half;
using half2 = __half2;
