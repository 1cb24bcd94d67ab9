// CUDA on the CPU. As with the real compiler, every .cu file has it without asking.
#pragma once
#pragma GCC system_header

#include "emulator/atomics.h"
#include "emulator/intrinsics.h"
#include "emulator/runtime_api.h"
