// Portable operators: one library for PyTorch, JAX, Paddle and NumPy. It needs C++17 and no framework.
//
//   template <class T>
//   void scale(opkiln::In<T> x, double by, opkiln::Out<T> y) {
//     for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * by;
//   }
//   OPKILN_OP("scale(x[...], by) -> y[...]", scale<float>, scale<double>);
#pragma once

#include "detail/abi.h"
#include "detail/errors.h"
#include "detail/floats.h"
#include "detail/threads.h"

// Registers kernels, one for each combination of dtypes. In a .cu file they are the GPU's.
#define OPKILN_OP(rule, ...) OPKILN_DETAIL_REGISTER(__COUNTER__, rule, __VA_ARGS__)

// Raises in Python unless the condition holds. The message is made of strings and numbers.
#define OPKILN_CHECK(condition, ...)                                                                  \
  do {                                                                                                \
    if (!(condition)) ::opkiln::detail::fail_check(#condition, __FILE__, __LINE__, ##__VA_ARGS__);    \
  } while (false)

struct CUstream_st;

namespace opkiln {

// A kernel in a .cu file may have the name of one in a .cpp file, and the linker must not merge the two.
inline namespace OPKILN_DETAIL_DEVICE {

// Dense and row-major. The shape is in the host's memory, so device code may use all but `shape`.
template <class T>
class Array {
 public:
  explicit Array(const OpkilnValue &value)
      : data_(static_cast<T *>(value.data)), size_(value.size), ndim_(value.ndim), shape_(value.shape) {}

  OPKILN_ANYWHERE T *data() const { return data_; }
  OPKILN_ANYWHERE int64_t size() const { return size_; }
  OPKILN_ANYWHERE int64_t ndim() const { return ndim_; }
  OPKILN_ANYWHERE T &operator[](int64_t index) const { return data_[index]; }
  OPKILN_ANYWHERE T *begin() const { return data_; }
  OPKILN_ANYWHERE T *end() const { return data_ + size_; }

  // A negative axis counts from the end.
  int64_t shape(int64_t axis) const {
    if (axis < -ndim_ || axis >= ndim_) detail::fail("shape(%ld) of an array with %ld dimension(s)", axis, ndim_);
    return shape_[axis < 0 ? axis + ndim_ : axis];
  }

 private:
  T *data_;
  int64_t size_, ndim_;
  const int64_t *shape_;
};

template <class T>
struct In : Array<const T> {
  using Array<const T>::Array;
};

// Allocated for the kernel, and not initialised.
template <class T>
struct Out : Array<T> {
  using Array<T>::Array;
};

template <class T>
struct InOut : Array<T> {
  using Array<T>::Array;
};

}  // namespace OPKILN_DETAIL_DEVICE

// The framework's current CUDA stream. Launch on it, and do not wait for it.
inline CUstream_st *stream() {
  if (!detail::current_call) detail::fail("opkiln::stream() is for the kernel's own thread, outside parallel_for");
  return static_cast<CUstream_st *>(detail::current_call->stream);
}

// Calls `work(first, last)` on parts of [begin, end), on as many threads as the framework allows.
// A range of at most `grain` is not split. An exception in one part is raised once all have ended.
template <class Work>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Work &work) {
  const auto part = [&](int64_t first, int64_t last) { work(first, last); };
  const OpkilnPart run = [](int64_t first, int64_t last, void *erased) {
    (*static_cast<decltype(part) *>(erased))(first, last);
  };
  detail::run_in_parts(begin, end, grain < 1 ? 1 : grain, run, const_cast<void *>(static_cast<const void *>(&part)));
}

}  // namespace opkiln

#include "detail/registration.h"
