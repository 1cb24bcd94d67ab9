#pragma once
#include "core_export.h"

CORE_API int base(void);
