#pragma once

#include <opkiln/op.h>

#include <cmath>

using opkiln::In, opkiln::List, opkiln::Out;

// An image that is smaller than the window gives no row, or no column.
#define POOL_RULE                                  \
  "pool(x[*, h, w], window[2], stride[2], mode=0)" \
  " -> y[*, max(0, (h - window[0]) / stride[0] + 1), max(0, (w - window[1]) / stride[1] + 1)]"

enum class Mode { max, mean };

// A list is in the host's memory, so its numbers are copied for device code.
struct Pool {
  int64_t height, width, down, across;
  Mode mode;

  Pool(List<int64_t> window, List<int64_t> stride, Mode mode)
      : height(window[0]), width(window[1]), down(stride[0]), across(stride[1]), mode(mode) {
    OPKILN_CHECK(height > 0 && width > 0 && down > 0 && across > 0, "window and stride must be positive");
    OPKILN_CHECK(mode == Mode::max || mode == Mode::mean, "there is no mode ", mode);
  }

  // The first index of an array runs over all its leading axes.
  OPKILN_ANYWHERE float operator()(const In<float> &x, int64_t image, int64_t row, int64_t column) const {
    float found = mode == Mode::max ? -INFINITY : 0;
    for (int64_t i = row * down; i < row * down + height; ++i)
      for (int64_t j = column * across; j < column * across + width; ++j)
        found = mode == Mode::max ? fmaxf(found, x(image, i, j)) : found + x(image, i, j);
    return mode == Mode::max ? found : found / (height * width);
  }
};
