// The entry for torch's dispatcher. torch.py finds the functions of torch's stable C interface for it.
#pragma once

#include "shapes.h"

namespace opkiln {
namespace OPKILN_DETAIL {
namespace torch {

// Each gives 0 on success.
struct Shim {
  int32_t (*dim)(void *, int64_t *);
  int32_t (*sizes)(void *, const int64_t **);
  int32_t (*dtype)(void *, int32_t *);
  int32_t (*layout)(void *, int32_t *);
  int32_t (*device_type)(void *, int32_t *);
  int32_t (*device_index)(void *, int32_t *);
  int32_t (*is_contiguous)(void *, bool *);
  int32_t (*const_data)(void *, void **);
  int32_t (*mutable_data)(void *, void **);
  int32_t (*empty_strided)(int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, void **);
  int32_t (*copy)(void *into, void *from, int32_t non_blocking);
  int32_t (*release)(void *);
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, OpkilnPart, void *);
  int32_t (*current_stream)(int32_t, void **);
};

// In torch's own numbers. All are 0 for a scalar.
struct Kind {
  int32_t dtype, layout, device_type, device_index;
};

struct Binding {
  const Shim *shim;
  const char *const *names;  // of each parameter, and last of the operator
  int64_t count;
  const OpkilnKernel *const *kernels;
  const Kind *kinds;  // of each parameter of each kernel
  const Step *steps;
  // Does in Python what `choose` and `follow` could not. Gives the kernel's index, or -1 and a message.
  int64_t (*decide)(OpkilnValue *values, const Kind *kinds, int64_t *sizes, char *error);
};

struct Invocation {
  const Binding &binding;
  const Shim &shim = *binding.shim;
  const int64_t count = binding.kernels[0]->count;
  const OpkilnParameter *parameters = binding.kernels[0]->parameters;
  OpkilnValue values[OPKILN_MOST_PARAMETERS];
  Kind kinds[OPKILN_MOST_PARAMETERS];
  // Owned: the tensors that torch gave, and those made here.
  void *given[OPKILN_MOST_PARAMETERS], *made[OPKILN_MOST_PARAMETERS];
  int64_t sizes[OPKILN_MOST_SIZES];
  char error[OPKILN_ERROR_LENGTH];

  OPKILN_PLUMBING Invocation(const Binding &chosen, const uint64_t *stack) : binding(chosen) {
    for (int64_t index = 0; index < count; ++index) {
      const OpkilnParameter &parameter = parameters[index];
      const uint64_t word = parameter.role == 'o' ? 0 : stack[index];
      values[index] = {nullptr, nullptr, 0, 0, static_cast<int64_t>(parameter.kind == 'b' ? word & 0xff : word)};
      kinds[index] = {0, 0, 0, 0};
      given[index] = parameter.role == 's' ? nullptr : reinterpret_cast<void *>(word);
      made[index] = nullptr;
    }
  }

  OPKILN_PLUMBING ~Invocation() {
    for (int64_t index = 0; index < count; ++index) {
      if (given[index]) shim.release(given[index]);
      if (made[index]) shim.release(made[index]);
    }
  }

  [[noreturn]] OPKILN_PLUMBING void refuse(const char *what, int64_t index, const char *advice) {
    fail("%s: cannot %s '%s'. %s", binding.names[count], what, binding.names[index], advice);
  }

  // Gives the kind of the first tensor.
  OPKILN_PLUMBING const Kind *examine() {
    const Kind *first = nullptr;
    for (int64_t index = count - 1; index >= 0; --index) {
      Kind &kind = kinds[index];
      if (void *tensor = given[index]) {
        if (shim.dtype(tensor, &kind.dtype) || shim.layout(tensor, &kind.layout) ||
            shim.device_type(tensor, &kind.device_type) || shim.device_index(tensor, &kind.device_index) ||
            shim.dim(tensor, &values[index].ndim) || shim.sizes(tensor, &values[index].shape))
          refuse("read the argument", index, "Pass a plain, dense tensor.");
        first = &kind;
      }
    }
    return first;
  }

  OPKILN_PLUMBING int64_t choose(int32_t device_index) {
    for (int64_t kernel = 0; kernel < binding.count; ++kernel) {
      bool fits = true;
      for (int64_t index = 0; fits && index < count; ++index) {
        Kind wanted = binding.kinds[kernel * count + index];
        wanted.device_index = device_index;
        fits = !given[index] || !__builtin_memcmp(&wanted, &kinds[index], sizeof wanted);
      }
      if (fits) return kernel;
    }
    return -1;
  }

  OPKILN_PLUMBING void make(int64_t index, const Kind &kind, int32_t device_index) {
    OpkilnValue &value = values[index];
    int64_t strides[OPKILN_MOST_SIZES], stride = 1;
    bool failed = value.ndim > OPKILN_MOST_SIZES;
    for (int64_t axis = value.ndim - 1; !failed && axis >= 0; --axis) {
      strides[axis] = stride;
      failed = value.shape[axis] && __builtin_mul_overflow(stride, value.shape[axis], &stride);
    }
    if (failed ||
        shim.empty_strided(value.ndim, value.shape, strides, kind.dtype, kind.device_type, device_index, &made[index]) ||
        (given[index] && shim.copy(made[index], given[index], 0)) || shim.mutable_data(made[index], &value.data))
      refuse("allocate", index, "It is too large, or the device is out of memory.");
  }

  OPKILN_PLUMBING uintptr_t end_of(int64_t index) {
    uintptr_t bytes = parameters[index].bytes;
    for (int64_t axis = 0; axis < values[index].ndim; ++axis) bytes *= static_cast<uintptr_t>(values[index].shape[axis]);
    return reinterpret_cast<uintptr_t>(values[index].data) + bytes;
  }

  // The kernel gets a dense copy of a tensor that is strided, or that it would change through another argument.
  OPKILN_PLUMBING void lay_out(const Kind *wanted, int32_t device_index) {
    for (int64_t index = 0; index < count; ++index) {
      const char role = parameters[index].role;
      void *&data = values[index].data;
      bool usable = false;
      if (given[index] && (shim.is_contiguous(given[index], &usable) ||
                           (role == 'i' ? shim.const_data : shim.mutable_data)(given[index], &data)))
        refuse("read the argument", index, "Pass a plain, dense tensor.");
      const uintptr_t start = reinterpret_cast<uintptr_t>(data);
      usable = usable && start % parameters[index].bytes == 0;
      for (int64_t other = 0; usable && other < index; ++other)
        if (given[other] && (role == 'm' || parameters[other].role == 'm'))
          usable = start >= end_of(other) || reinterpret_cast<uintptr_t>(values[other].data) >= end_of(index);
      if (role != 's' && !usable) make(index, wanted[index], device_index);
    }
  }
};

OPKILN_PLUMBING void handle(const OpkilnTorchEntry &entry, uint64_t *stack) {
  const Binding &binding = *static_cast<const Binding *>(__atomic_load_n(&entry.binding, __ATOMIC_ACQUIRE));
  Invocation now(binding, stack);
  const int32_t device_index = now.examine()->device_index;
  int64_t chosen = now.choose(device_index);
  if (chosen < 0 || !follow(binding.steps, now.values, now.sizes))
    chosen = binding.decide(now.values, now.kinds, now.sizes, now.error);
  if (chosen < 0) fail("%s", now.error);

  const OpkilnKernel &kernel = *binding.kernels[chosen];
  now.parameters = kernel.parameters;
  now.lay_out(binding.kinds + chosen * now.count, device_index);
  OpkilnCall call{now.values, nullptr, device_index, {now.shim.parallel_for, nullptr, nullptr, nullptr, 0}, now.error};
  if (kernel.owner->on_gpu && now.shim.current_stream(device_index, &call.stream))
    fail("%s: torch gave no CUDA stream.", binding.names[now.count]);
  if (!kernel.run(&kernel, &call)) fail("%s", now.error);

  for (int64_t index = 0; index < now.count; ++index) {
    const char role = kernel.parameters[index].role;
    if (role == 'm' && now.made[index] && now.shim.copy(now.given[index], now.made[index], 0))
      now.refuse("write to the argument", index, "Its elements share memory: pass a clone.");
    if (role == 'o') {
      *stack++ = reinterpret_cast<uint64_t>(now.made[index]);
      now.made[index] = nullptr;
    }
  }
}

}  // namespace torch
}  // namespace OPKILN_DETAIL
}  // namespace opkiln
