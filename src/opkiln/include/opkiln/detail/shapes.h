// Follows a shape rule that steps.py has turned into steps. Whatever is not plainly right is left to Python.
#pragma once

#include "errors.h"

namespace opkiln {
namespace OPKILN_DETAIL {

// Steps push sizes on a stack, until '=' or '>' takes them as a shape.
struct Step {
  int64_t code, parameter, first, second;
};

// `sizes` has room for OPKILN_MOST_SIZES, and keeps the outputs' shapes. A list of arrays stands for its `item`.
OPKILN_PLUMBING bool follow(const Step* step, OpkilnValue* values, int64_t item, int64_t* sizes) {
  int64_t *top = sizes, *const limit = sizes + OPKILN_MOST_SIZES;
  for (;; ++step) {
    OpkilnValue* value = values + step->parameter;
    const int64_t code = step->code, first = step->first, second = step->second;
    if (value->ndim < 0 && item >= 0) value = static_cast<OpkilnValue*>(value->data) + item;
    const int64_t ndim = value->ndim;
    const bool is_absent = value->flags & OPKILN_ABSENT;
    if (code == '.' || top == limit) return code == '.';
    if (code == 'j') {  // past the steps that check an optional input
      step += is_absent ? first : 0;
    } else if (code == '#' || code == 's') {
      *top++ = code == '#' ? first : value->scalar;
    } else if (code == '<') {  // without a lower bound, the upper one is for a double's bits but its sign
      const int64_t number = first == INT64_MIN ? value->scalar & INT64_MAX : value->scalar;
      if (!is_absent && (number < first || number > second)) return false;
    } else if (code == 'i') {
      if (first >= value->size) return false;
      *top++ = static_cast<const int64_t*>(value->data)[first];
    } else if (code == ':') {  // a slice of the shape. A negative bound counts from past the end.
      int64_t axis = first < 0 ? first + ndim + 1 : first;
      const int64_t end = second < 0 ? second + ndim + 1 : second;
      if (is_absent || axis < 0 || axis > end || end > ndim || end - axis > limit - top) return false;
      while (axis < end) *top++ = value->shape[axis++];
    } else if (code == '=') {
      if (top - sizes != ndim) return false;
      for (; top > sizes; --top)
        if (top[-1] != value->shape[top - 1 - sizes]) return false;
    } else if (code == '>') {
      value->shape = sizes;
      value->ndim = top - sizes;
      for (; sizes < top; ++sizes)
        if (*sizes < 0) return false;
    } else {
      if (code == '?') return false;
      const int64_t right = *--top, left = top[-1];
      // Python's integers have no end, so large ones are left to it.
      if (((static_cast<uint64_t>(left) + INT32_MAX) | (static_cast<uint64_t>(right) + INT32_MAX)) >> 32) return false;
      if (code == '/' && (left < 0 || right <= 0)) return false;
      top[-1] = code == '+'                       ? left + right
                : code == '-'                     ? left - right
                : code == '*'                     ? left * right
                : code == '/'                     ? left / right
                : (code == 'm') == (left < right) ? left
                                                  : right;
    }
  }
}

}  // namespace OPKILN_DETAIL
}  // namespace opkiln
