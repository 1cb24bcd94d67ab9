// What OPKILN_OP makes: a description of each kernel, read from its C++ type, in the library's list.
#pragma once

#include "threads.h"
#include "torch.h"
#include "xla.h"

struct __half;
struct __nv_bfloat16;

namespace opkiln {
namespace OPKILN_DETAIL {

// std::complex and its CUDA relatives are known by their members, since <complex> is slow to compile.
template <class T, class = void>
constexpr bool is_complex = false;
template <class T>
constexpr bool is_complex<T, std::void_t<decltype(std::declval<T>().imag())>> =
    std::is_floating_point_v<typename T::value_type> && sizeof(T) == 2 * sizeof(typename T::value_type) &&
    sizeof(T) >= 8 && sizeof(T) <= 16;

template <class T>
constexpr char kind_of = std::is_same_v<T, bool>                                             ? 'b'
                         : std::is_integral_v<T> && sizeof(T) <= 8                           ? (std::is_signed_v<T> ? 'i' : 'u')
                         : std::is_same_v<T, float> || std::is_same_v<T, double>             ? 'f'
                         : std::is_same_v<T, half> || std::is_same_v<T, ::__half>            ? 'f'
                         : std::is_same_v<T, bfloat16> || std::is_same_v<T, ::__nv_bfloat16> ? 'B'
                         : is_complex<T>                                                     ? 'c'
                                                                                             : 0;

template <class T>
struct Parameter {
  static_assert(kind_of<T> && kind_of<T> != 'c',
                "a kernel's parameter must be opkiln::In<T>, Out<T>, InOut<T>, an integer, a float or a bool");
  static constexpr OpkilnParameter described{'s', kind_of<T>, sizeof(T)};
  static T from(const OpkilnValue &value) {
    if constexpr (std::is_integral_v<T>) return static_cast<T>(value.scalar);
    else return static_cast<T>(floats::same_bits<double>(value.scalar));
  }
};

template <class View, class T, char role>
struct ArrayParameter {
  static_assert(kind_of<T> != 0,
                "an array's element must be bool, an integer, float, double, opkiln::half, opkiln::bfloat16 or "
                "a std::complex, without const");
  static constexpr OpkilnParameter described{role, kind_of<T>, sizeof(T)};
  static View from(const OpkilnValue &value) { return View(value); }
};

template <class T>
struct Parameter<In<T>> : ArrayParameter<In<T>, T, 'i'> {};
template <class T>
struct Parameter<Out<T>> : ArrayParameter<Out<T>, T, 'o'> {};
template <class T>
struct Parameter<InOut<T>> : ArrayParameter<InOut<T>, T, 'm'> {};

template <class Result, class... Arguments>
struct Signature {
  static_assert(std::is_void_v<Result>, "a kernel returns void, and gives its results through opkiln::Out<T>");
  static_assert(sizeof...(Arguments) >= 1 && sizeof...(Arguments) <= OPKILN_MOST_PARAMETERS,
                "a kernel takes from 1 to 64 parameters");
  static constexpr int64_t count = sizeof...(Arguments);
  static constexpr OpkilnParameter parameters[] = {Parameter<std::decay_t<Arguments>>::described...};

  template <auto function, int... indices>
  __attribute__((always_inline)) static void apply(const OpkilnValue *values) {
    if constexpr (sizeof...(indices) < count) apply<function, indices..., sizeof...(indices)>(values);
    else function(Parameter<std::decay_t<Arguments>>::from(values[indices])...);
  }
};

template <class Result, class... Arguments>
Signature<Result, Arguments...> signature_of(Result (*)(Arguments...));

OPKILN_PLUMBING bool report(const OpkilnKernel &kernel, OpkilnCall &call, const char *why) {
  const char *name = kernel.owner->rule + __builtin_strspn(kernel.owner->rule, " \t\n");
  const int length = static_cast<int>(__builtin_strcspn(name, " ("));
  __builtin_snprintf(call.error, OPKILN_ERROR_LENGTH, "%.*s: %s", length, name, why);
  return false;
}

OPKILN_PLUMBING bool run_on_cpu(const OpkilnKernel *kernel, OpkilnCall *call) {
  bool has_results = false, has_room = false;
  for (int64_t index = 0; index < kernel->count; ++index) {
    const char role = kernel->parameters[index].role;
    OpkilnValue &value = call->values[index];
    value.size = 1;
    for (int64_t axis = 0; role != 's' && axis < value.ndim; ++axis) value.size *= value.shape[axis];
    has_results |= role == 'o' || role == 'm';
    has_room |= (role == 'o' || role == 'm') && value.size;
  }
  // A kernel would divide by an empty axis, or launch an empty grid, to write nothing.
  if (has_results && !has_room) return true;
  OpkilnCall *const outer = current_call;
  current_call = call;
  bool succeeded = true;
  try {
    kernel->body(call->values);
  } catch (...) {
    succeeded = report(*kernel, *call, what_was_thrown());
  }
  current_call = outer;
  return succeeded;
}

#ifdef __CUDACC__
OPKILN_PLUMBING bool run_on_gpu(const OpkilnKernel *kernel, OpkilnCall *call) {
  int before = 0;
  cudaError_t status = cudaGetDevice(&before);
  const bool moves = status == cudaSuccess && call->gpu >= 0 && call->gpu != before;
  if (moves) status = cudaSetDevice(static_cast<int>(call->gpu));
  const bool ran = status == cudaSuccess && run_on_cpu(kernel, call);
  const cudaError_t launched = cudaGetLastError();
  if (moves) cudaSetDevice(before);
  if (ran) status = launched;
  return status == cudaSuccess ? ran : report(*kernel, *call, cudaGetErrorString(status));
}
#define OPKILN_DETAIL_RUN run_on_gpu
#define OPKILN_DETAIL_IS_ON_GPU 1
#else
#define OPKILN_DETAIL_RUN run_on_cpu
#define OPKILN_DETAIL_IS_ON_GPU 0
#endif

inline OpkilnOperator *operators = nullptr;

// `Use` is a type of one file's own, so that no two uses of OPKILN_OP share their variables.
template <class Use, auto function>
struct Kernel {
  using Type = decltype(signature_of(function));
  static void body(const OpkilnValue *values) { Type::template apply<function>(values); }
  static void *for_xla(void *frame) { return xla::handle(described, frame); }
  static inline const OpkilnKernel described{Type::count, Type::parameters, OPKILN_DETAIL_RUN, for_xla, body, &Use::described};
};

template <class Use, auto... functions>
struct Registration {
  template <int entry>
  static void for_torch(uint64_t *stack, uint64_t, uint64_t) { torch::handle(Use::described.torch[entry], stack); }

  static inline const OpkilnKernel *const kernels[] = {&Kernel<Use, functions>::described...};

  Registration(const char *rule, const char *file, int line) {
    Use::described = {rule, file, line, OPKILN_DETAIL_IS_ON_GPU, sizeof...(functions), kernels,
                      {{for_torch<0>, nullptr}, {for_torch<1>, nullptr}}, operators};
    operators = &Use::described;
  }
};

}  // namespace OPKILN_DETAIL

namespace {
template <int number>
struct UseOfMacro {
  static inline OpkilnOperator described;
};
}  // namespace
}  // namespace opkiln

extern "C" __attribute__((used, visibility("default"))) inline OpkilnOperator *opkiln_operators_v1() {
  return opkiln::detail::operators;
}

#define OPKILN_DETAIL_REGISTER(number, ...) OPKILN_DETAIL_REGISTER_AS(number, __VA_ARGS__)
#define OPKILN_DETAIL_REGISTER_AS(number, rule, ...)                                       \
  static const ::opkiln::detail::Registration<::opkiln::UseOfMacro<number>, __VA_ARGS__>  \
      opkiln_registration_##number(rule, __FILE__, __LINE__)
