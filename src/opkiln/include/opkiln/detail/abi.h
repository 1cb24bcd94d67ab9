// How a library describes its operators, and how they are called. abi.py has the other side.
// Shipped libraries hold this layout: a change needs a new opkiln_operators_vN beside the old one.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { OPKILN_MOST_PARAMETERS = 64, OPKILN_MOST_SIZES = 512, OPKILN_ERROR_LENGTH = 1024 };

struct OpkilnParameter {
  char role;  // i: In, o: Out, m: InOut, s: a scalar
  char kind;  // b: bool, i: signed, u: unsigned, f: float, B: bfloat, c: complex
  uint8_t bytes;
};

struct OpkilnValue {
  void *data;
  const int64_t *shape;
  int64_t ndim;
  int64_t size;    // `run` fills it in
  int64_t scalar;  // an integer, or the bits of a double
};

typedef void (*OpkilnPart)(int64_t first, int64_t last, void *context);

// A framework either splits a range itself, or lends threads, or only says how many may be started.
struct OpkilnThreads {
  int32_t (*split)(int64_t begin, int64_t end, int64_t grain, OpkilnPart part, void *context);
  int64_t (*count)(void *pool);
  bool (*lend)(void *pool, void (*task)(void *), void *context);
  void *pool;
  int64_t limit;
};

struct OpkilnCall {
  struct OpkilnValue *values;
  void *stream;
  int64_t gpu;  // -1: the current one
  struct OpkilnThreads threads;
  char *error;  // OPKILN_ERROR_LENGTH bytes
};

struct OpkilnKernel {
  int64_t count;
  const struct OpkilnParameter *parameters;
  // False if it failed, and then `call->error` says why. No exception leaves it.
  bool (*run)(const struct OpkilnKernel *kernel, struct OpkilnCall *call);
  void *(*xla_handler)(void *frame);
  void (*body)(const struct OpkilnValue *values);
  const struct OpkilnOperator *owner;
};

// torch gives a kernel no context, so each entry reads its own binding.
struct OpkilnTorchEntry {
  void (*function)(uint64_t *stack, uint64_t inputs, uint64_t outputs);
  const void *binding;
};

// One use of OPKILN_OP.
struct OpkilnOperator {
  const char *rule;
  const char *file;
  int64_t line;
  int64_t on_gpu;
  int64_t count;
  const struct OpkilnKernel *const *kernels;
  struct OpkilnTorchEntry torch[2];
  struct OpkilnOperator *next;
};
