// A quick proof that a kernel can change no array through another. Where there is none, overlap.py decides.
#pragma once

#include "errors.h"

namespace opkiln {
namespace OPKILN_DETAIL {

// The memory of an array that is not empty, and has no negative stride.
struct Span {
  uintptr_t start, end;
  const OpkilnValue* value;
  int64_t element;  // in bytes
  bool is_changed;
  const Span* next_changed;
};

// Gives false for an array that is empty.
OPKILN_PER_ITEM bool measure(const OpkilnValue& value, OpkilnParameter parameter, Span* span) {
  int64_t size = 1, last = 0;
  for (int64_t axis = 0; axis < value.ndim; size *= value.shape[axis++])
    last += value.strides ? (value.shape[axis] - 1) * value.strides[axis] : 0;
  const uintptr_t start = reinterpret_cast<uintptr_t>(value.data);
  const uintptr_t bytes = static_cast<uintptr_t>(value.strides ? last + 1 : size) * parameter.bytes;
  *span = {start, start + bytes, &value, parameter.bytes, parameter.role == 'm', nullptr};
  return size;
}

// Whether each axis steps past all that the shorter steps reach. `shift` is the stride of one more axis, of two.
OPKILN_PER_ITEM bool axes_nest(const OpkilnValue& value, int64_t shift) {
  const int64_t ndim = value.ndim + (shift >= 0);
  for (int64_t axis = 0; axis < ndim; ++axis) {
    if (axis < value.ndim && value.shape[axis] == 1) continue;
    const int64_t stride = axis < value.ndim ? value.strides[axis] : shift;
    int64_t reach = 0;
    for (int64_t other = 0; other < ndim; ++other) {
      const int64_t step = other < value.ndim ? value.strides[other] : shift;
      if (other != axis && step <= stride) reach += step * (other < value.ndim ? value.shape[other] - 1 : 1);
    }
    if (reach >= stride) return false;
  }
  return true;
}

// Whether two views only interleave, as the keys and the values of one cache do.
OPKILN_PER_ITEM bool interleave(const Span& lower, const Span& higher) {
  const OpkilnValue &one = *lower.value, &other = *higher.value;
  const int64_t distance = static_cast<int64_t>(higher.start - lower.start);
  bool alike = one.strides && other.strides && one.ndim == other.ndim && lower.element == higher.element;
  for (int64_t axis = 0; alike && axis < one.ndim; ++axis)
    alike = one.shape[axis] == other.shape[axis] && one.strides[axis] == other.strides[axis];
  return alike && distance % lower.element == 0 && axes_nest(one, distance / lower.element);
}

// A merge sort, since qsort's calls would take longer than all else that is done for a long list.
OPKILN_PER_ITEM Span** sorted_by_start(Span** spans, Span** spare, int64_t count) {
  for (int64_t width = 1; width < count; width *= 2) {
    for (int64_t first = 0; first < count; first += 2 * width) {
      const int64_t middle = first + width < count ? first + width : count;
      const int64_t last = middle + width < count ? middle + width : count;
      for (int64_t left = first, right = middle, out = first; out < last; ++out)
        spare[out] =
            spans[right == last || (left < middle && spans[left]->start <= spans[right]->start) ? left++ : right++];
    }
    Span** const merged = spare;
    spare = spans;
    spans = merged;
  }
  return spans;
}

// `order` has room for twice `count`.
OPKILN_PER_ITEM bool are_separate(Span* spans, Span** order, int64_t count) {
  for (int64_t index = 0; index < count; ++index) order[index] = spans + index;
  order = sorted_by_start(order, order + count, count);
  const Span* next_changed = nullptr;
  for (int64_t index = count - 1; index >= 0; --index) {
    Span& span = *order[index];
    span.next_changed = next_changed;
    if (span.is_changed) {
      if (span.value->strides && !axes_nest(*span.value, -1)) return false;
      for (int64_t later = index + 1; later < count && order[later]->start < span.end; ++later)
        if (!interleave(span, *order[later])) return false;
      next_changed = &span;
      continue;
    }
    for (const Span* later = span.next_changed; later && later->start < span.end; later = later->next_changed)
      if (!interleave(span, *later)) return false;
  }
  return true;
}

}  // namespace OPKILN_DETAIL
}  // namespace opkiln
