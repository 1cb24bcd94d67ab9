// How a library describes its operators, and how they are called. abi.py has the other side.
//
// Shipped libraries hold this layout, so it only grows: a new field goes last in its structure, and means "as before"
// when it is zero. OpkilnLibrary gives the size of each structure, by which a caller of any age can tell which fields
// there are and how much to fill with zeros. What an older caller must not ignore gets a bit in OpkilnLibrary::needs.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { OPKILN_MOST_PARAMETERS = 64, OPKILN_MOST_SIZES = 512, OPKILN_ERROR_LENGTH = 1024 };
enum { OPKILN_CPU = 1, OPKILN_CUDA = 2, OPKILN_ROCM = 10, OPKILN_EMULATOR = 12 };       // devices, by DLPack's numbers
enum { OPKILN_STRIDED = 1, OPKILN_OPTIONAL = 2, OPKILN_LIST = 4 };                      // a parameter's flags
enum { OPKILN_ABSENT = 1, OPKILN_BOUNDED = 2, OPKILN_COPY = 4, OPKILN_BROADCAST = 8 };  // a value's flags

struct OpkilnParameter {
  char role;  // i: In, m: InOut, s: a scalar, o: Out, k: Saved, w: Scratch
  char kind;  // b: bool, i: signed, u: unsigned, f: float, B: bfloat, 4: e4m3fn, 5: e5m2, c: complex, s: a string
  uint8_t bytes;
  uint8_t flags;
};

struct OpkilnValue {
  void* data;  // an array's elements, a list's numbers, a string's characters, or the values of a list of arrays
  const int64_t* shape;
  int64_t ndim;
  int64_t size;            // a list's length. `run` fills in an array's.
  int64_t scalar;          // an integer, the bits of a double, or the axis of an output's `<=`
  const int64_t* strides;  // in elements. Null for a dense, row-major array.
  int64_t* count;          // on the array's device: how much of that axis is used
  uint64_t flags;
  const char* name;  // `run` fills it in under OPKILN_DEBUG
};

typedef void (*OpkilnPart)(int64_t first, int64_t last, void* context);

// A framework either splits a range itself, or lends threads, or only says how many may be started.
struct OpkilnThreads {
  int32_t (*split)(int64_t begin, int64_t end, int64_t grain, OpkilnPart part, void* context);
  int64_t (*count)(void* pool);
  bool (*lend)(void* pool, void (*task)(void*), void* context);
  void* pool;
  int64_t limit;
};

struct OpkilnBlock {
  int64_t bytes;
  void *data, *owner;  // `allocate` sets these
};

struct OpkilnAllocator {
  bool (*allocate)(void* context, struct OpkilnBlock* block);
  void (*release)(void* context, struct OpkilnBlock* block);
  void* context;
};

struct OpkilnCall {
  struct OpkilnValue* values;
  void* stream;
  int64_t device_index;  // -1: the current one
  struct OpkilnThreads threads;
  char* error;                       // OPKILN_ERROR_LENGTH bytes
  struct OpkilnAllocator allocator;  // of a GPU's memory
};

struct OpkilnKernel {
  int64_t count;
  const struct OpkilnParameter* parameters;
  // False if it failed, and then `call->error` says why. No exception leaves it.
  bool (*run)(const struct OpkilnKernel* kernel, struct OpkilnCall* call);
  void* (*xla_handler)(void* frame);
  void (*body)(const struct OpkilnValue* values);
  const struct OpkilnOperator* owner;
};

// torch gives a kernel no context, so each entry reads its own binding.
struct OpkilnTorchEntry {
  void (*function)(uint64_t* stack, uint64_t inputs, uint64_t outputs);
  const void* binding;
};

// One use of OPKILN_OP.
struct OpkilnOperator {
  const char* rule;
  const char* file;
  int64_t line;
  int64_t device_type;
  int64_t count;
  const struct OpkilnKernel* const* kernels;
  struct OpkilnTorchEntry torch[2];
  struct OpkilnOperator* next;
  // An entry calls this of the library that its binding is for, which after an edit is a later one than its own.
  void (*torch_call)(const void* binding, uint64_t* stack);
  void* (*numpy_call)(void* binding, void* const* arguments, intptr_t count);  // as Python's METH_FASTCALL
  const char* const* names;  // of the parameters. The caller sets them.
};

struct OpkilnLibrary {
  uint64_t size, needs;
  uint64_t parameter_size, value_size, call_size, kernel_size, operator_size, torch_binding_size;
  struct OpkilnOperator* operators;
  uint64_t numpy_binding_size;
  void* (*read_numpy_binding)(void* object);  // the caller sets it
};
