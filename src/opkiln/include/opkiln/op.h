// Portable operators: one library for PyTorch, JAX, Paddle and NumPy. It needs C++17 and no framework.
//
//   template <class T>
//   void scale(opkiln::In<T> x, double by, opkiln::Out<T> y) {
//     for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * by;
//   }
//   OPKILN_OP("scale(x[...], by) -> y[...]", scale<float>, scale<double>);
//
// detail/parameters.h has the types that a kernel may take.
#pragma once

#include "detail/floats.h"
#include "detail/parameters.h"
#include "detail/registration.h"
#include "detail/threads.h"

// Registers kernels, one for each combination of dtypes. In a .cu or .hip file they are the GPU's.
#define OPKILN_OP(rule, ...) OPKILN_DETAIL_REGISTER(__COUNTER__, rule, __VA_ARGS__)

// Raises in Python unless the condition holds. The message is made of strings and numbers.
#define OPKILN_CHECK(condition, ...)                                                               \
  do {                                                                                             \
    if (!(condition)) ::opkiln::detail::fail_check(#condition, __FILE__, __LINE__, ##__VA_ARGS__); \
  } while (false)

#if defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)
#define OPKILN_DETAIL_STREAM ihipStream_t
#else
#define OPKILN_DETAIL_STREAM CUstream_st
#endif
struct OPKILN_DETAIL_STREAM;

namespace opkiln {

// The framework's current cudaStream_t or hipStream_t. Launch on it, and do not wait for it.
inline OPKILN_DETAIL_STREAM* stream() {
  return static_cast<OPKILN_DETAIL_STREAM*>(detail::own_call("opkiln::stream()").stream);
}

// Calls `work(first, last)` on parts of [begin, end), on as many threads as the framework allows.
// A range of at most `grain` is not split. An exception in one part is raised once all have ended.
template <class Work>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Work& work) {
  const auto part = [&](int64_t first, int64_t last) { work(first, last); };
  const OpkilnPart run = [](int64_t first, int64_t last, void* erased) {
    (*static_cast<decltype(part)*>(erased))(first, last);
  };
  detail::run_in_parts(begin, end, grain < 1 ? 1 : grain, run, const_cast<void*>(static_cast<const void*>(&part)));
}

inline namespace OPKILN_DETAIL_DEVICE {

// Memory on the kernel's device, for a size that only the kernel knows. It is not initialised. On a GPU it comes
// from the framework, and may end before the launches that use it do.
template <class T>
class Workspace {
 public:
  explicit Workspace(int64_t size) : size_(size) {
    if (is_on_gpu) allocator_ = detail::own_call("opkiln::Workspace").allocator;
    if (size > 0 && !__builtin_mul_overflow(size, sizeof(T), &block_.bytes)) {
      if (is_on_gpu) allocator_.allocate(allocator_.context, &block_);
      else block_.data = __builtin_malloc(static_cast<size_t>(block_.bytes));
    }
    if (size && !block_.data)
      detail::fail("cannot allocate a workspace of %lld elements", static_cast<long long>(size));
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    if (!is_on_gpu) __builtin_free(block_.data);
    else if (size_) allocator_.release(allocator_.context, &block_);
  }

  T* data() const { return static_cast<T*>(block_.data); }
  int64_t size() const { return size_; }

 private:
  static constexpr bool is_on_gpu = detail::is_gpu(detail::device_type);
  OpkilnAllocator allocator_{};
  OpkilnBlock block_{};
  int64_t size_;
};

}  // namespace OPKILN_DETAIL_DEVICE
}  // namespace opkiln
