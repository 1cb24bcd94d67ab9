// Follows a shape rule that shapes.py has turned into steps. Whatever is not plainly right is left to Python.
#pragma once

#include "errors.h"

namespace opkiln {
namespace OPKILN_DETAIL {

// Steps push sizes on a stack, until '=' or '>' takes them as a shape.
struct Step {
  int64_t code, parameter, first, second;
};

// `sizes` has room for OPKILN_MOST_SIZES, and keeps the outputs' shapes.
OPKILN_PLUMBING bool follow(const Step *step, OpkilnValue *values, int64_t *sizes) {
  int64_t *top = sizes, *const limit = sizes + OPKILN_MOST_SIZES;
  for (;; ++step) {
    OpkilnValue &value = values[step->parameter];
    if (top == limit) return false;
    switch (step->code) {
      case '.':
        return true;
      case '#':
        *top++ = step->first;
        break;
      case 's':
        *top++ = value.scalar;
        break;
      case '<':
        if (value.scalar < step->first || value.scalar > step->second) return false;
        break;
      case ':': {  // a slice of the shape. A negative bound counts from past the end.
        int64_t axis = step->first < 0 ? step->first + value.ndim + 1 : step->first;
        const int64_t end = step->second < 0 ? step->second + value.ndim + 1 : step->second;
        if (axis < 0 || axis > end || end > value.ndim || end - axis > limit - top) return false;
        while (axis < end) *top++ = value.shape[axis++];
        break;
      }
      case '=':
        if (top - sizes != value.ndim) return false;
        for (; top > sizes; --top)
          if (top[-1] != value.shape[top - 1 - sizes]) return false;
        break;
      case '>':
        value.shape = sizes;
        value.ndim = top - sizes;
        for (; sizes < top; ++sizes)
          if (*sizes < 0) return false;
        break;
      case '+':
        if (--top, __builtin_add_overflow(top[-1], *top, top - 1)) return false;
        break;
      case '-':
        if (--top, __builtin_sub_overflow(top[-1], *top, top - 1)) return false;
        break;
      case '*':
        if (--top, __builtin_mul_overflow(top[-1], *top, top - 1)) return false;
        break;
      case '/':
        if (--top, top[-1] < 0 || *top <= 0) return false;
        top[-1] /= *top;
        break;
      default:
        return false;
    }
  }
}

}  // namespace OPKILN_DETAIL
}  // namespace opkiln
