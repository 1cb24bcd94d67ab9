// The entry for NumPy: a function that Python calls. It takes the plain calls, and hands every other to Python code.
#pragma once

#include "overlap.h"
#include "shapes.h"

namespace opkiln {
namespace OPKILN_DETAIL {
namespace numpy {

// What follows Python's own header in an array.
struct Fields {
  void* data;
  int ndim;
  const int64_t *shape, *strides;
  void *base, *dtype;
  int flags;
};
constexpr int dense = 0x1, aligned = 0x100, writeable = 0x400;

// Python's objects and the functions of its stable interface, from entry.py. It grows as the structures of abi.h do.
struct Binding {
  void *ndarray, *float_type, *int_type, *yes, *no, *none, *empty, *in_python, *error_type;
  void* (*call)(void* function, void* const* arguments, size_t count, void* names);
  void* (*item)(void* tuple, intptr_t index);
  void* (*new_tuple)(intptr_t size);
  int (*set_item)(void* tuple, intptr_t index, void* stolen);
  void* (*new_integer)(long long);
  long long (*as_integer)(void*, int* overflow);
  double (*as_double)(void*);
  void (*keep)(void*), (*release)(void*);
  void* (*release_lock)();
  void (*take_lock)(void*);
  void* (*raise)(void* type, const char* format, ...);
  int64_t header;  // its size. The type is its last field.
  int64_t count;
  const OpkilnKernel* const* kernels;
  void* const* dtypes;  // of each parameter of each kernel
  const Step* steps;
  int64_t returned_count;
  const int64_t* returned;  // the parameters' positions
  int64_t cores;
  const char* (*getenv)(const char*);  // no Python may run while a kernel does, or it would swallow a Ctrl-C
  long (*atol)(const char*);
};

// Gives false for whatever is not plainly what the kernel takes. `strides` has room for 8.
OPKILN_PLUMBING bool read(const Binding& binding, void* object, OpkilnParameter parameter, void* dtype,
                          OpkilnValue& value, int64_t* strides) {
  const Fields& array = *reinterpret_cast<const Fields*>(static_cast<char*>(object) + binding.header);
  void* const type = reinterpret_cast<void* const*>(&array)[-1];
  int overflow = 0;
  if (object == binding.none) return (value.flags = parameter.flags & OPKILN_OPTIONAL ? OPKILN_ABSENT : 0);
  if (parameter.role == 's' && parameter.kind == 'b')
    return (value.scalar = object == binding.yes) || object == binding.no;
  if (parameter.role == 's' && (parameter.kind == 'i' || parameter.kind == 'u'))
    return type == binding.int_type && (value.scalar = binding.as_integer(object, &overflow), !overflow);
  if (parameter.role == 's') {
    const double number = type == binding.float_type ? binding.as_double(object) : 0;
    __builtin_memcpy(&value.scalar, &number, sizeof number);
    return type == binding.float_type;
  }
  const int needed = aligned | (parameter.role == 'm' ? writeable : 0);
  if (type != binding.ndarray || array.dtype != dtype || (array.flags & needed) != needed) return false;
  value.data = array.data, value.shape = array.shape, value.ndim = array.ndim;
  if (!(parameter.flags & OPKILN_STRIDED)) return array.flags & dense;
  for (int axis = 0; axis < array.ndim; ++axis) {
    if (axis == 8 || array.strides[axis] < 0 || array.strides[axis] % parameter.bytes) return false;
    strides[axis] = array.strides[axis] / parameter.bytes;
  }
  value.strides = strides;
  return true;
}

OPKILN_PLUMBING bool nothing_is_shared(const OpkilnKernel& kernel, const OpkilnValue* values) {
  Span spans[OPKILN_MOST_PARAMETERS], *order[2 * OPKILN_MOST_PARAMETERS];
  int64_t filled = 0;
  for (int64_t index = 0; index < kernel.count; ++index)
    filled += values[index].data && measure(values[index], kernel.parameters[index], spans + filled);
  return are_separate(spans, order, filled);
}

// Gives null if Python has raised.
OPKILN_PLUMBING void* make(const Binding& binding, void* dtype, OpkilnValue& value) {
  void *arguments[] = {binding.new_tuple(value.ndim), dtype}, *size = *arguments;
  for (int64_t axis = 0; size && axis < value.ndim; ++axis)
    if ((size = binding.new_integer(value.shape[axis]))) binding.set_item(*arguments, axis, size);
  void* const made = size ? binding.call(binding.empty, arguments, 2, nullptr) : nullptr;
  binding.release(*arguments);
  if (made) value.data = reinterpret_cast<const Fields*>(static_cast<char*>(made) + binding.header)->data;
  return made;
}

// `arguments` are a tuple of the operator's own, and whether the call is padded.
OPKILN_PLUMBING void* call(const Binding& binding, void* const* arguments,
                           bool (*nothing_is_shared)(const OpkilnKernel&, const OpkilnValue*)) {
  OpkilnValue values[OPKILN_MOST_PARAMETERS];
  void *objects[OPKILN_MOST_PARAMETERS], *const *dtypes = nullptr;
  int64_t strides[OPKILN_MOST_PARAMETERS][8], sizes[OPKILN_MOST_SIZES], inputs = 0;
  const OpkilnKernel* kernel = nullptr;
  const int64_t count = binding.kernels[0]->count;
  bool fits = false;
  for (int64_t chosen = 0; !fits && chosen < binding.count; ++chosen) {
    kernel = binding.kernels[chosen], dtypes = binding.dtypes + chosen * count, fits = true;
    __builtin_memset(values, 0, static_cast<size_t>(count) * sizeof *values);
    for (inputs = 0; fits && inputs < count && __builtin_strchr("ims", kernel->parameters[inputs].role); ++inputs)
      fits = read(binding, objects[inputs] = binding.item(*arguments, inputs), kernel->parameters[inputs],
                  dtypes[inputs], values[inputs], strides[inputs]);
  }
  if (!fits || !follow(binding.steps, values, -1, sizes) || (nothing_is_shared && !nothing_is_shared(*kernel, values)))
    return binding.call(binding.in_python, arguments, 2, nullptr);

  int64_t end = inputs;
  while (end < count && (objects[end] = make(binding, dtypes[end], values[end]))) ++end;
  void* result = nullptr;
  if (end == count) {
    char error[OPKILN_ERROR_LENGTH];
    const char* const setting = binding.getenv("OMP_NUM_THREADS");
    const int64_t asked = setting ? binding.atol(setting) : 0;
    OpkilnCall now{values, nullptr, -1, {nullptr, nullptr, nullptr, nullptr, asked > 0 ? asked : binding.cores},
                   error,  {}};
    void* const thread = binding.release_lock();
    const bool ran = kernel->run(kernel, &now);
    binding.take_lock(thread);
    if (!ran) binding.raise(binding.error_type, "%s", error);
    else if (binding.returned_count > 1) result = binding.new_tuple(binding.returned_count);
    else binding.keep(result = binding.returned_count ? objects[*binding.returned] : binding.none);
    for (int64_t index = 0; result && binding.returned_count > 1 && index < binding.returned_count; ++index) {
      binding.keep(objects[binding.returned[index]]);
      binding.set_item(result, index, objects[binding.returned[index]]);
    }
  }
  while (end > inputs) binding.release(objects[--end]);
  return result;
}

}  // namespace numpy
}  // namespace OPKILN_DETAIL
}  // namespace opkiln
