// Reads from a kernel's C++ type what it takes, and makes its arguments from a call's values.
#pragma once

#include "floats.h"
#include "parameters.h"

struct __half;
struct __nv_bfloat16;
struct __hip_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace opkiln {
namespace OPKILN_DETAIL {

// std::complex and its CUDA relatives are known by their members, since <complex> is slow to compile.
template <class T, class = void>
constexpr bool is_complex = false;
template <class T>
constexpr bool is_complex<T, std::void_t<decltype(std::declval<T>().imag())>> =
    std::is_floating_point_v<typename T::value_type> && sizeof(T) == 2 * sizeof(typename T::value_type) &&
    sizeof(T) >= 8 && sizeof(T) <= 16;

template <class T, class One, class Other>
constexpr bool is_either = std::is_same_v<T, One> || std::is_same_v<T, Other>;

// As in OpkilnParameter, and 0 for a type that is no element of an array.
template <class T>
constexpr char kind_of = std::is_same_v<T, bool>                        ? 'b'
                         : std::is_integral_v<T> && sizeof(T) <= 8      ? (std::is_signed_v<T> ? 'i' : 'u')
                         : is_either<T, float, double>                  ? 'f'
                         : is_either<T, half, ::__half>                 ? 'f'
                         : is_either<T, bfloat16, ::__nv_bfloat16>      ? 'B'
                         : std::is_same_v<T, ::__hip_bfloat16>          ? 'B'
                         : is_either<T, float8_e4m3fn, ::__nv_fp8_e4m3> ? '4'
                         : is_either<T, float8_e5m2, ::__nv_fp8_e5m2>   ? '5'
                         : is_complex<T>                                ? 'c'
                                                                        : 0;

// `described.kind` is 0 for a type that a kernel cannot take.
template <class T, bool is_enum = std::is_enum_v<T>>
struct Parameter {
  static constexpr OpkilnParameter described{'s', kind_of<T> == 'c' ? '\0' : kind_of<T>, sizeof(T) % 256, 0};
  static T from(const OpkilnValue& value) {
    if constexpr (std::is_integral_v<T>) return static_cast<T>(value.scalar);
    else return static_cast<T>(floats::same_bits<double>(value.scalar));
  }
};

template <class T>
struct Parameter<T, true> : Parameter<std::underlying_type_t<T>> {
  static T from(const OpkilnValue& value) { return static_cast<T>(value.scalar); }
};

template <>
struct Parameter<const char*> {
  static constexpr OpkilnParameter described{'s', 's', 1, 0};
  static const char* from(const OpkilnValue& value) { return static_cast<const char*>(value.data); }
};

template <class View, class T, char role, uint8_t flags = 0>
struct ArrayParameter {
  static constexpr OpkilnParameter described{role, kind_of<T>, sizeof(T) % 256, flags};
  static View from(const OpkilnValue& value) { return View(value); }
};

template <class T>
struct Parameter<In<T>, false> : ArrayParameter<In<T>, T, 'i'> {};
template <class T>
struct Parameter<InOut<T>, false> : ArrayParameter<InOut<T>, T, 'm'> {};
template <class T>
struct Parameter<StridedIn<T>, false> : ArrayParameter<StridedIn<T>, T, 'i', OPKILN_STRIDED> {};
template <class T>
struct Parameter<StridedInOut<T>, false> : ArrayParameter<StridedInOut<T>, T, 'm', OPKILN_STRIDED> {};
template <class T>
struct Parameter<Out<T>, false> : ArrayParameter<Out<T>, T, 'o'> {};
template <class T>
struct Parameter<Saved<T>, false> : ArrayParameter<Saved<T>, T, 'k'> {};
template <class T>
struct Parameter<Scratch<T>, false> : ArrayParameter<Scratch<T>, T, 'w'> {};

constexpr OpkilnParameter wrapped(OpkilnParameter inner, uint8_t flag, bool is_allowed) {
  return {inner.role, is_allowed ? inner.kind : '\0', inner.bytes, static_cast<uint8_t>(inner.flags | flag)};
}

constexpr bool is_one_array(OpkilnParameter inner) {
  return (inner.role == 'i' || inner.role == 'm') && !(inner.flags & (OPKILN_LIST | OPKILN_OPTIONAL));
}

template <class T>
struct Parameter<List<T>, false> {
  static constexpr OpkilnParameter inner = Parameter<T>::described;
  static constexpr OpkilnParameter described =
      wrapped(inner, OPKILN_LIST, is_one_array(inner) || is_either<T, int64_t, double>);
  static List<T> from(const OpkilnValue& value) { return List<T>(value); }
};

template <class T>
struct Parameter<Optional<T>, false> {
  static constexpr OpkilnParameter inner = Parameter<T>::described;
  static constexpr OpkilnParameter described =
      wrapped(inner, OPKILN_OPTIONAL, is_one_array(inner) || (inner.role == 's' && !(inner.flags & OPKILN_OPTIONAL)));
  static Optional<T> from(const OpkilnValue& value) {
    return {Parameter<T>::from(value), !(value.flags & OPKILN_ABSENT)};
  }
};

// mistakes.py finds this name in the compiler's output, and looks the position up in the rule.
template <int position, class Type>
struct ParameterNumber {
  static_assert(Parameter<Type>::described.kind != 0, "opkiln cannot pass this parameter");
  static constexpr bool is_known = Parameter<Type>::described.kind != 0;
};

template <class Result, class... Arguments>
struct Signature {
  static_assert(std::is_void_v<Result>, "a kernel returns void, and gives its results through opkiln::Out<T>");
  static_assert(sizeof...(Arguments) >= 1 && sizeof...(Arguments) <= OPKILN_MOST_PARAMETERS,
                "a kernel takes from 1 to 64 parameters");
  static constexpr int64_t count = sizeof...(Arguments);
  static constexpr OpkilnParameter parameters[] = {Parameter<Arguments>::described...};
  static constexpr bool is_known = (... && (Parameter<Arguments>::described.kind != 0));
  static constexpr bool changes = (... || (Parameter<Arguments>::described.role == 'm'));
  static constexpr bool unpacks = (... || (Parameter<Arguments>::described.kind == 's' ||
                                           Parameter<Arguments>::described.flags & (OPKILN_LIST | OPKILN_OPTIONAL)));

  template <auto function, int... indices>
  __attribute__((always_inline)) static void apply(const OpkilnValue* values) {
    if constexpr (sizeof...(indices) < count) apply<function, indices..., sizeof...(indices)>(values);
    else if constexpr ((... & ParameterNumber<indices + 1, Arguments>::is_known))
      function(Parameter<Arguments>::from(values[indices])...);
  }
};

template <class Result, class... Arguments>
Signature<Result, std::decay_t<Arguments>...> signature_of(Result (*)(Arguments...));

}  // namespace OPKILN_DETAIL
}  // namespace opkiln
