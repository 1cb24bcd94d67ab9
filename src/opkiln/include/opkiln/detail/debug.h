// Under OPKILN_DEBUG: finds an output that a kernel leaves unwritten, by a pattern that is still in it afterwards.
#pragma once

#include <vector>

#include "device.h"

namespace opkiln {
namespace OPKILN_DETAIL {
inline namespace OPKILN_DETAIL_DEVICE {

inline bool is_to_be_written(OpkilnParameter parameter, const OpkilnValue& value) {
  return (parameter.role == 'o' || parameter.role == 'k') && !value.count;
}

// In a float all ones are a NaN that no arithmetic makes, and that survives a `+=`.
inline unsigned char pattern(OpkilnParameter parameter, bool is_second) {
  return is_second ? 0x5a : parameter.kind == 'i' || parameter.kind == 'u' ? 0xa5 : 0xff;
}

// Runs the kernel. `unwritten` has a flag for each element of each output, which stays only if the pattern does.
inline void run_over_patterns(const OpkilnKernel& kernel, OpkilnCall& call, bool is_second,
                              std::vector<bool>* unwritten) {
  for (int64_t index = 0; index < kernel.count; ++index) {
    const OpkilnParameter parameter = kernel.parameters[index];
    const OpkilnValue& value = call.values[index];
    if (is_to_be_written(parameter, value) || parameter.role == 'w')
      fill(value.data, pattern(parameter, is_second), static_cast<size_t>(value.size) * parameter.bytes, call.stream);
  }
  kernel.body(call.values);
  for (int64_t index = 0; index < kernel.count; ++index) {
    const OpkilnParameter parameter = kernel.parameters[index];
    const OpkilnValue& value = call.values[index];
    if (!is_to_be_written(parameter, value) || !value.size) continue;
    std::vector<unsigned char> bytes(static_cast<size_t>(value.size) * parameter.bytes);
    fetch(bytes.data(), value.data, bytes.size(), call.stream);
    unwritten[index].resize(static_cast<size_t>(value.size), true);
    for (size_t at = 0; at < bytes.size(); ++at)
      if (bytes[at] != pattern(parameter, is_second)) unwritten[index][at / parameter.bytes] = false;
  }
  if (const char* const failure = leave(-1)) fail("%s", failure);
}

[[noreturn]] inline void fail_unwritten(const OpkilnValue& value, int64_t element) {
  char place[OPKILN_ERROR_LENGTH / 2] = "";
  int64_t step = value.size;
  for (int64_t axis = 0; axis < value.ndim; element %= step, ++axis)
    append(place, axis ? ", " : ""), append(place, element / (step /= value.shape[axis]));
  fail(
      "output '%s' is unwritten at index [%s], or is read there before it is written. An output does not start as "
      "zeros",
      value.name ? value.name : "", place);
}

inline void run_and_check_outputs(const OpkilnKernel& kernel, OpkilnCall& call) {
  bool can_repeat = true, is_repeated = false;
  for (int64_t index = 0; index < kernel.count; ++index) {
    const OpkilnParameter parameter = kernel.parameters[index];
    OpkilnValue& value = call.values[index];
    value.name = kernel.owner->names ? kernel.owner->names[index] : nullptr;
    for (int64_t item = 0; parameter.flags & OPKILN_LIST && parameter.role != 's' && item < value.size; ++item)
      static_cast<OpkilnValue*>(value.data)[item].name = value.name;
    can_repeat &= parameter.role != 'm' && !value.count;
  }
  std::vector<bool> unwritten[OPKILN_MOST_PARAMETERS];
  run_over_patterns(kernel, call, false, unwritten);
  for (int64_t index = 0; index < kernel.count; ++index) {
    const OpkilnParameter parameter = kernel.parameters[index];
    // A short number may be the pattern by chance. Then a second run, over another pattern, tells.
    const bool is_certain = parameter.bytes >= (parameter.kind == 'f' ? 4 : 8) || parameter.kind == 'b';
    for (size_t at = 0; at < unwritten[index].size() && (is_certain || can_repeat); ++at) {
      if (unwritten[index][at] && !is_certain && !is_repeated) {
        std::vector<bool> again[OPKILN_MOST_PARAMETERS];
        run_over_patterns(kernel, call, is_repeated = true, again);
        for (int64_t other = 0; other < kernel.count; ++other)
          for (size_t each = 0; each < again[other].size(); ++each)
            unwritten[other][each] = unwritten[other][each] && again[other][each];
      }
      if (unwritten[index][at]) fail_unwritten(call.values[index], static_cast<int64_t>(at));
    }
  }
}

}  // namespace OPKILN_DETAIL_DEVICE
}  // namespace OPKILN_DETAIL
}  // namespace opkiln
