#pragma once
#define CORE_API __attribute__((visibility("default")))
