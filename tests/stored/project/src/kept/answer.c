#include "core.h"

int answer(void) { return base() + EXTRA; }
