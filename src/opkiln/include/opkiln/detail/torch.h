// The entry for torch's dispatcher. entry.py finds the functions of torch's stable C interface for it.
#pragma once

#include "overlap.h"
#include "shapes.h"

namespace opkiln {
namespace OPKILN_DETAIL {
namespace torch {

// Each gives 0 on success. It grows as the structures of abi.h do, and so does Binding.
struct Shim {
  int32_t (*dim)(void*, int64_t*);
  int32_t (*sizes)(void*, const int64_t**);
  int32_t (*dtype)(void*, int32_t*);
  int32_t (*layout)(void*, int32_t*);
  int32_t (*device_type)(void*, int32_t*);
  int32_t (*device_index)(void*, int32_t*);
  int32_t (*is_contiguous)(void*, bool*);
  int32_t (*const_data)(void*, void**);
  int32_t (*mutable_data)(void*, void**);
  int32_t (*empty_strided)(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, void**);
  int32_t (*copy)(void* into, void* from, int32_t non_blocking);
  int32_t (*release)(void*);
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, OpkilnPart, void*);
  int32_t (*current_stream)(int32_t, void**);
  int32_t (*strides)(void*, const int64_t**);
  int32_t (*list_size)(void*, size_t*);
  int32_t (*list_item)(void*, size_t, uint64_t*);
  int32_t (*release_list)(void*);
  int32_t (*string_text)(void*, void**);
  int32_t (*string_length)(void*, size_t*);
  int32_t (*release_string)(void*);
  void (*release_optional)(void*);
  // Has torch throw an exception of its own. It could not catch one from another C++ runtime.
  void (*check)(bool holds, const char* function, const char* file, uint32_t line, const char* message);
  int32_t (*view)(void*, int64_t ndim, const int64_t* shape, const int64_t* strides, int64_t offset, void**);
};

// In torch's own numbers. A dtype or a device type of -1 is not known.
struct Kind {
  int32_t dtype, layout, device_type, device_index;
};

struct Binding {
  const Shim* shim;
  const char* const* names;  // of each parameter, and last of the operator
  int64_t count;
  const OpkilnKernel* const* kernels;
  const Kind* kinds;  // of each parameter of each kernel
  const Step* steps;
  // Does in Python what the quick checks could not. It answers in the value after the parameters', with the kernel's
  // index, or with -1 and a message. What it returns is anything at all if a signal's handler has raised.
  int64_t (*decide)(OpkilnValue* values, const Kind* kinds, int64_t* sizes, char* error);
  void (*call)(const void* binding, uint64_t* stack);
  const Step* item_steps;      // for each index of the lists of arrays
  const OpkilnValue* initial;  // of each parameter
  int64_t chosen_output;       // if not -1, the inputs are followed by this one's optional dtype
  int64_t takes_device;        // and then by an optional device
  int32_t byte_dtype, count_dtype;
  void (*interrupt)();  // has Python raise KeyboardInterrupt as soon as it runs again
};

// What a call owns for one value: the tensor or string that torch gave, and the tensor made here.
struct Held {
  void *given, *made;
  int64_t parameter;
};

// Its methods give false on failure, and then `error` says why. They throw nothing.
struct Call {
  const Binding& binding;
  const Shim& shim;
  const OpkilnParameter* parameters;
  // There is a value for each parameter, then one whose kind is `out_dtype` and `device`, then the lists' items.
  int64_t count, total;
  OpkilnValue* values;
  Kind* kinds;
  Held* held;
  Span* spans;
  int64_t* numbers;
  int64_t items;  // in each list of arrays
  Kind where;
  bool is_plain;
  int64_t* sizes;
  char* error;

  template <class Pointer = void*>
  static Pointer pointer(uint64_t word) {
    return reinterpret_cast<Pointer>(word);
  }

  bool is_input(int64_t index) const {
    const char role = parameters[index].role;
    return role == 'i' || role == 'm' || role == 's';
  }

  OPKILN_PLUMBING bool refuse(const char* what, int64_t index, const char* advice) {
    __builtin_snprintf(error, OPKILN_ERROR_LENGTH, "%s: cannot %s '%s'. %s", binding.names[count], what,
                       binding.names[held[index].parameter], advice);
    return false;
  }

  // Gives false for None, and else replaces the word by what it holds.
  bool unwrap(uint64_t& word) {
    uint64_t* const box = pointer<uint64_t*>(word);
    if (box) word = *box, shim.release_optional(box);
    return box;
  }

  OPKILN_PLUMBING int64_t length_of(int64_t index, uint64_t word) {
    size_t length = 0;
    if (word && parameters[index].flags & OPKILN_OPTIONAL) word = *pointer<uint64_t*>(word);
    if (word && parameters[index].flags & OPKILN_LIST) shim.list_size(pointer(word), &length);
    return static_cast<int64_t>(length);
  }

  // Takes an optional input, a list or a string. Gives false if nothing is left to take.
  OPKILN_PER_ITEM bool unpack(int64_t index, uint64_t& word) {
    const OpkilnParameter parameter = parameters[index];
    OpkilnValue& value = values[index];
    value.size = length_of(index, word);
    if (parameter.flags & OPKILN_OPTIONAL && !unwrap(word)) return value.flags = OPKILN_ABSENT, false;
    if (parameter.kind == 's') {
      size_t length = 0;
      shim.string_text(held[index].made = pointer(word), &value.data);
      shim.string_length(pointer(word), &length);
      value.size = static_cast<int64_t>(length);
      is_plain &= length == __builtin_strlen(static_cast<char*>(value.data));
      return false;
    }
    if (!(parameter.flags & OPKILN_LIST)) return true;
    const bool has_numbers = parameter.role == 's';
    value.data = has_numbers ? static_cast<void*>(numbers) : values + total;
    value.shape = &value.size;
    value.ndim = has_numbers ? 1 : -1;
    for (int64_t item = 0; item < value.size; ++item) {
      uint64_t found = 0;
      shim.list_item(pointer(word), static_cast<size_t>(item), &found);
      if (has_numbers) *numbers++ = static_cast<int64_t>(found);
      else held[total++] = {pointer(found), nullptr, index};
    }
    shim.release_list(pointer(word));
    if (!has_numbers) is_plain &= items < 0 || items == value.size, items = value.size;
    return false;
  }

  OPKILN_PLUMBING void take_options(uint64_t* word) {
    Kind& asked = kinds[count];
    asked = {-1, 0, -1, -1};
    if (binding.chosen_output >= 0 && unwrap(*word++)) asked.dtype = static_cast<int32_t>(word[-1]);
    if (binding.takes_device && unwrap(*word))
      asked.device_type = static_cast<int32_t>(*word >> 32), asked.device_index = static_cast<int32_t>(*word);
    where = asked;
  }

  OPKILN_PLUMBING bool examine(int64_t index) {
    OpkilnValue& value = values[index];
    Kind& kind = kinds[index];
    const OpkilnParameter parameter = parameters[held[index].parameter];
    void* const tensor = held[index].given;
    bool is_dense = true;
    if (shim.dtype(tensor, &kind.dtype) || shim.layout(tensor, &kind.layout) ||
        shim.device_type(tensor, &kind.device_type) || shim.device_index(tensor, &kind.device_index) ||
        shim.dim(tensor, &value.ndim) || shim.sizes(tensor, &value.shape) ||
        (kind.layout == binding.kinds->layout &&
         (shim.is_contiguous(tensor, &is_dense) || (!is_dense && shim.strides(tensor, &value.strides)) ||
          (parameter.role == 'i' ? shim.const_data : shim.mutable_data)(tensor, &value.data))))
      return refuse("read the argument", index, "Pass a plain, dense tensor.");
    if (where.device_type < 0 || where.device_index < 0) where.device_index = kind.device_index;
    if (where.device_type < 0) where.device_type = kind.device_type;
    is_plain &= kind.layout == binding.kinds->layout && kind.device_type == where.device_type &&
                kind.device_index == where.device_index;
    return true;
  }

  OPKILN_PLUMBING int64_t choose() {
    for (int64_t kernel = 0; kernel < binding.count; ++kernel) {
      const Kind* wanted = binding.kinds + kernel * count;
      bool fits = wanted->device_type == where.device_type &&
                  (where.dtype < 0 || where.dtype == wanted[binding.chosen_output].dtype);
      bool is_too_deep = false;
      for (int64_t index = 0; fits && index < total; ++index) {
        const int64_t position = held[index].parameter;
        fits = !held[index].given || kinds[index].dtype == wanted[position].dtype;
        is_too_deep |= values[index].ndim > 8 && binding.kernels[kernel]->parameters[position].flags & OPKILN_STRIDED;
      }
      if (fits) return is_too_deep ? -1 : kernel;
    }
    return -1;
  }

  OPKILN_PLUMBING int64_t ask_python() {
    int64_t& answer = values[count].scalar = -2;
    binding.decide(values, kinds, sizes, error);
    if (answer != -2) return answer;
    __builtin_snprintf(error, OPKILN_ERROR_LENGTH, "%s was interrupted.", binding.names[count]);
    return binding.interrupt(), -1;
  }

  OPKILN_PLUMBING bool items_fit() {
    for (int64_t item = 0; item < items; ++item)
      if (!follow(binding.item_steps, values, item, sizes)) return false;
    return true;
  }

  OPKILN_PER_ITEM bool nothing_is_shared() {
    int64_t filled = 0;
    for (int64_t index = 0; index < total; ++index)
      filled += held[index].given && measure(values[index], parameters[held[index].parameter], spans + filled);
    return are_separate(spans, reinterpret_cast<Span**>(spans + total), filled);
  }

  OPKILN_PLUMBING bool make(int64_t ndim, const int64_t* shape, int32_t dtype, void** tensor, void** data) {
    int64_t strides[OPKILN_MOST_SIZES], stride = 1;
    bool failed = ndim > OPKILN_MOST_SIZES;
    for (int64_t axis = ndim - 1; !failed && axis >= 0; --axis) {
      strides[axis] = stride;
      failed = shape[axis] && __builtin_mul_overflow(stride, shape[axis], &stride);
    }
    return !failed && !shim.empty_strided(ndim, shape, strides, dtype, where.device_type, where.device_index, tensor) &&
           !shim.mutable_data(*tensor, data);
  }

  // Allocates an output, or the dense copy of an input that the kernel cannot take as it is.
  OPKILN_PLUMBING bool lay_out(int64_t index, const Kind* wanted) {
    OpkilnValue& value = values[index];
    Held& own = held[index];
    const OpkilnParameter parameter = parameters[own.parameter];
    if (void* given = value.flags & OPKILN_BROADCAST ? own.given : nullptr) {  // `decide` has worked out the view
      if (shim.view(given, value.ndim, value.shape, value.strides, 0, &own.given))
        return refuse("broadcast", index, "Expand it yourself.");
      shim.release(given);
    }
    if (own.given ? !(value.flags & OPKILN_COPY) && (!value.strides || parameter.flags & OPKILN_STRIDED) &&
                        (reinterpret_cast<uintptr_t>(value.data) & (parameter.bytes - 1u)) == 0
                  : index >= count || is_input(index))
      return true;
    value.strides = nullptr;
    void* place = nullptr;
    const bool made =
        make(value.ndim, value.shape, wanted[own.parameter].dtype, &own.made, &value.data) &&
        !(own.given && shim.copy(own.made, own.given, 0)) &&
        (!(value.flags & OPKILN_BOUNDED) || make(0, value.shape, binding.count_dtype, &own.given, &place));
    value.count = static_cast<int64_t*>(place);
    return made || refuse("allocate", index, "It is too large, or the device is out of memory.");
  }

  static bool allocate(void* erased, OpkilnBlock* block) {
    Call& call = *static_cast<Call*>(erased);
    return call.make(1, &block->bytes, call.binding.byte_dtype, &block->owner, &block->data);
  }

  static void release(void* erased, OpkilnBlock* block) { static_cast<Call*>(erased)->shim.release(block->owner); }

  // Leaves on the stack each output but the scratch. One with a `<=` is followed by its count.
  OPKILN_PLUMBING bool run(int64_t chosen, uint64_t* stack) {
    const OpkilnKernel& kernel = *binding.kernels[chosen];
    const Kind* wanted = binding.kinds + chosen * count;
    parameters = kernel.parameters;
    where.device_type = wanted->device_type;
    for (int64_t index = 0; index < total; ++index)
      if (!lay_out(index, wanted)) return false;
    OpkilnCall call{values,
                    nullptr,
                    where.device_index,
                    {shim.parallel_for, nullptr, nullptr, nullptr, 0},
                    error,
                    {allocate, release, this}};
    if (is_gpu(kernel.owner->device_type) &&
        (!shim.current_stream || shim.current_stream(where.device_index, &call.stream)))
      return refuse("find the stream of", 0, "Check that torch can use this GPU.");
    if (!kernel.run(&kernel, &call)) return false;
    for (int64_t index = 0; index < total; ++index)
      if (held[index].made && parameters[held[index].parameter].role == 'm' &&
          shim.copy(held[index].given, held[index].made, 0))
        return refuse("write to the argument", index, "Pass a clone.");
    for (int64_t index = 0; index < count; ++index) {
      if (parameters[index].role != 'o' && parameters[index].role != 'k') continue;
      *stack++ = reinterpret_cast<uint64_t>(held[index].made);
      if (held[index].given) *stack++ = reinterpret_cast<uint64_t>(held[index].given);
      held[index].given = held[index].made = nullptr;
    }
    return true;
  }
};

// What only some operators need. A source compiles those that its kernels' parameters ask for.
struct Extras {
  int64_t (Call::*length_of)(int64_t, uint64_t);
  bool (Call::*unpack)(int64_t, uint64_t&);
  bool (Call::*items_fit)();
  bool (Call::*nothing_is_shared)();
};

OPKILN_PLUMBING void call(const Binding& binding, uint64_t* stack, const Extras& extras) {
  int64_t sizes[OPKILN_MOST_SIZES];
  char error[OPKILN_ERROR_LENGTH];
  const int64_t count = binding.kernels[0]->count;
  Call now{binding, *binding.shim, binding.kernels[0]->parameters, count, count + 1, {}, {}, {}, {}, {}, -1, {}, true,
           sizes,   error};
  int64_t inputs = 0, room = count + 1;
  for (; inputs < count && now.is_input(inputs); ++inputs)
    room += extras.length_of ? (now.*extras.length_of)(inputs, stack[inputs]) : 0;
  constexpr size_t each = sizeof(OpkilnValue) + sizeof(Kind) + sizeof(Held) + sizeof(Span) + 3 * sizeof(int64_t);
  const size_t bytes = static_cast<size_t>(room) * each;
  const bool is_long = room > OPKILN_MOST_PARAMETERS;
  void* const memory = is_long ? __builtin_malloc(bytes) : __builtin_alloca(bytes);
  if (!memory) return now.shim.check(false, "", "", 0, "opkiln is out of memory.");
  now.values = static_cast<OpkilnValue*>(__builtin_memset(memory, 0, bytes));
  now.kinds = reinterpret_cast<Kind*>(now.values + room);
  now.held = reinterpret_cast<Held*>(now.kinds + room);
  now.numbers = reinterpret_cast<int64_t*>(now.held + room);
  now.spans = reinterpret_cast<Span*>(now.numbers + room);

  for (int64_t index = 0; index < count; ++index) {
    now.values[index] = binding.initial[index];
    now.held[index].parameter = index;
    if (index >= inputs || (extras.unpack && !(now.*extras.unpack)(index, stack[index]))) continue;
    const OpkilnParameter parameter = now.parameters[index];
    if (parameter.role != 's') now.held[index].given = Call::pointer(stack[index]);
    else now.values[index].scalar = static_cast<int64_t>(parameter.kind == 'b' ? stack[index] & 0xff : stack[index]);
  }
  now.take_options(stack + inputs);
  bool succeeded = true;
  for (int64_t index = 0; succeeded && index < now.total; ++index)
    succeeded = !now.held[index].given || now.examine(index);
  if (succeeded) {
    int64_t chosen = now.is_plain ? now.choose() : -1;
    if (chosen >= 0) now.parameters = binding.kernels[chosen]->parameters;
    if (chosen < 0 || (extras.items_fit && !(now.*extras.items_fit)()) ||
        !follow(binding.steps, now.values, -1, sizes) ||
        (extras.nothing_is_shared && !(now.*extras.nothing_is_shared)()))
      chosen = now.ask_python();
    succeeded = chosen >= 0 && now.run(chosen, stack);
  }

  for (int64_t index = 0; index < now.total; ++index) {
    const Held& own = now.held[index];
    if (own.given) now.shim.release(own.given);
    if (own.made) (now.parameters[own.parameter].kind == 's' ? now.shim.release_string : now.shim.release)(own.made);
  }
  if (is_long) __builtin_free(memory);
  if (!succeeded) now.shim.check(false, "", "", 0, error);
}

template <bool unpacks, bool changes>
void call_with(const void* binding, uint64_t* stack) {
  Extras extras{};
  if constexpr (unpacks) extras = {&Call::length_of, &Call::unpack, &Call::items_fit, nullptr};
  if constexpr (changes) extras.nothing_is_shared = &Call::nothing_is_shared;
  call(*static_cast<const Binding*>(binding), stack, extras);
}

inline void enter(const OpkilnTorchEntry& entry, uint64_t* stack) {
  const void* binding = __atomic_load_n(&entry.binding, __ATOMIC_ACQUIRE);
  static_cast<const Binding*>(binding)->call(binding, stack);
}

}  // namespace torch
}  // namespace OPKILN_DETAIL
}  // namespace opkiln
