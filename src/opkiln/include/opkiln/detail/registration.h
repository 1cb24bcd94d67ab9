// What OPKILN_OP makes: a description of each kernel in the library's list, and the entries that run it.
#pragma once

#include "numpy.h"
#include "signature.h"
#include "torch.h"
#include "xla.h"
#ifdef OPKILN_DEBUG
#include "debug.h"
#endif

namespace opkiln {
namespace OPKILN_DETAIL {

inline OpkilnLibrary library{sizeof(OpkilnLibrary),
                             0,
                             sizeof(OpkilnParameter),
                             sizeof(OpkilnValue),
                             sizeof(OpkilnCall),
                             sizeof(OpkilnKernel),
                             sizeof(OpkilnOperator),
                             sizeof(torch::Binding),
                             nullptr,
                             sizeof(numpy::Binding),
                             nullptr};

template <bool changes>
void* for_numpy(void* binding, void* const* arguments, intptr_t) {
  const auto& found = *static_cast<const numpy::Binding*>(library.read_numpy_binding(binding));
  if constexpr (changes) return numpy::call(found, arguments, numpy::nothing_is_shared);
  else return numpy::call(found, arguments, nullptr);
}

OPKILN_PLUMBING bool report(const OpkilnKernel& kernel, OpkilnCall& call, const char* why) {
  const char* name = kernel.owner->rule + __builtin_strspn(kernel.owner->rule, " \t\n");
  const int length = static_cast<int>(__builtin_strcspn(name, " ("));
  __builtin_snprintf(call.error, OPKILN_ERROR_LENGTH, "%.*s: %s", length, name, why);
  return false;
}

inline namespace OPKILN_DETAIL_DEVICE {

// Works out the size of an array, or of each in a list, and starts a `<=` output. Gives whether there is any room.
OPKILN_PLUMBING bool prepare(OpkilnParameter parameter, OpkilnValue& value, void* stream) {
  const bool is_list = parameter.flags & OPKILN_LIST;
  OpkilnValue* array = is_list ? static_cast<OpkilnValue*>(value.data) : &value;
  int64_t room = 0;
  for (int64_t left = is_list ? value.size : !(value.flags & OPKILN_ABSENT); left--; room |= array++->size) {
    array->size = 1;
    for (int64_t axis = 0; axis < array->ndim; ++axis) array->size *= array->shape[axis];
  }
  if (value.count) {
    room = value.shape[value.scalar < 0 ? value.scalar + value.ndim : value.scalar];
    fill(value.data, 0, static_cast<size_t>(value.size) * parameter.bytes, stream);
    store(value.count, room, stream);
  }
  return room;
}

OPKILN_PLUMBING bool run(const OpkilnKernel* kernel, OpkilnCall* call) {
  int before = -1;
  const char* const refusal = enter(call->device_index, &before);
  bool succeeded = !refusal || report(*kernel, *call, refusal), has_results = false, has_room = false;
  for (int64_t index = 0; succeeded && index < kernel->count; ++index) {
    const OpkilnParameter parameter = kernel->parameters[index];
    OpkilnValue& value = call->values[index];
    const bool is_filled = parameter.role != 's' && prepare(parameter, value, call->stream);
    if (parameter.role == 'o' || parameter.role == 'k' || (parameter.role == 'm' && !(value.flags & OPKILN_ABSENT)))
      has_results = true, has_room |= is_filled;
  }
  OpkilnCall* const outer = current_call;
  current_call = call;
  try {
    // A kernel would divide by an empty axis, or launch an empty grid, to write nothing.
#ifdef OPKILN_DEBUG
    if (succeeded && (has_room || !has_results)) run_and_check_outputs(*kernel, *call);
#else
    if (succeeded && (has_room || !has_results)) kernel->body(call->values);
#endif
  } catch (...) {
    succeeded = report(*kernel, *call, what_was_thrown());
  }
  current_call = outer;
  const char* const failure = leave(before);
  return succeeded && (!failure || report(*kernel, *call, failure));
}

// `Use` is a type of one file's own, so that no two uses of OPKILN_OP share their variables.
template <class Use, auto function>
struct Kernel {
  using Type = decltype(signature_of(function));
  static void body(const OpkilnValue* values) { Type::template apply<function>(values); }
  static void* for_xla(void* frame) { return xla::handle(described, frame); }
  static inline const OpkilnKernel described{Type::count, Type::parameters, run, for_xla, body, &Use::described};
};

template <class Use, auto... functions>
struct Registration {
  static constexpr bool is_known = (... && decltype(signature_of(functions))::is_known);
  static inline const OpkilnKernel* const kernels[] = {&Kernel<Use, functions>::described...};

  template <int entry>
  static void for_torch(uint64_t* stack, uint64_t, uint64_t) {
    torch::enter(Use::described.torch[entry], stack);
  }

  Registration(const char* rule, const char* file, int line) {
    constexpr bool unpacks = (... || decltype(signature_of(functions))::unpacks);
    constexpr bool changes = (... || decltype(signature_of(functions))::changes);
    Use::described = {rule,
                      file,
                      line,
                      device_type,
                      sizeof...(functions),
                      kernels,
                      {{for_torch<0>, nullptr}, {for_torch<1>, nullptr}},
                      library.operators,
                      torch::call_with<unpacks, changes>,
                      for_numpy<changes>,
                      nullptr};
    library.operators = &Use::described;
  }
};

}  // namespace OPKILN_DETAIL_DEVICE
}  // namespace OPKILN_DETAIL

namespace {
template <int number>
struct UseOfMacro {
  static inline OpkilnOperator described;
};
}  // namespace
}  // namespace opkiln

#ifdef _WIN32
#define OPKILN_DETAIL_EXPORT dllexport
#else
#define OPKILN_DETAIL_EXPORT visibility("default")
#endif
extern "C" __attribute__((used, OPKILN_DETAIL_EXPORT)) inline OpkilnLibrary* opkiln_operators_v2() {
  return &opkiln::detail::library;
}

#define OPKILN_DETAIL_REGISTER(number, ...) OPKILN_DETAIL_REGISTER_AS(number, __VA_ARGS__)
#define OPKILN_DETAIL_REGISTER_AS(number, rule, ...)                                                                   \
  static const ::opkiln::detail::Registration<::opkiln::UseOfMacro<number>, __VA_ARGS__> opkiln_registration_##number( \
      rule, __FILE__, __LINE__);                                                                                       \
  static_assert(decltype(opkiln_registration_##number)::is_known,                                                      \
                "each parameter of a kernel must be opkiln::In<T>, Out<T>, a number or another type that "             \
                "opkiln can pass, in " #rule)
