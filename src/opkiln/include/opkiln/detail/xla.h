// The entry for XLA's foreign function interface. Shapes and dtypes were checked when JAX traced the call.
#pragma once

#include "device.h"

namespace opkiln {
namespace OPKILN_DETAIL {
// The leading fields of the structures of xla/ffi/api/c_api.h, which a test compares them with.
namespace xla {

constexpr int metadata_extension = 1, unknown_error = 2, int32_dtype = 4, float32_dtype = 11;

// clang-format off
struct Version { size_t size; void *extension; int major_version, minor_version; };
struct Metadata { size_t size; Version version; uint32_t traits; };
struct Extension { size_t size; int type; Extension *next; Metadata *metadata; };
struct Buffer { size_t size; void *extension; int dtype; void *data; int64_t rank; const int64_t *dims; };
struct Buffers { size_t size; void *extension; int64_t count; int *types; Buffer **items; };
struct Words { int dtype; size_t count; int64_t *data; };
struct Attributes { size_t size; void *extension; int64_t count; int *types; void *names; Words **items; };
struct NewError { size_t size; void *extension; const char *message; int code; };
struct OldError { size_t size; void *extension; void *error; };
struct Query { size_t size; void *extension; void *context; void *answer; };
struct Task { size_t size; void *extension; void *context; void (*task)(void *); void *data; };
struct NewMemory { size_t size; void *extension; void *context; size_t bytes, alignment; void *data; };
struct OldMemory { size_t size; void *extension; void *context; size_t bytes; void *data; };
// clang-format on

struct Api {
  size_t size;
  void* extension;
  Version version;
  void* internal;
  void* (*create_error)(NewError*);
  void* get_message;
  void (*destroy_error)(OldError*);
  void* register_handler;
  void* (*get_stream)(Query*);
  void* unused[4];
  void* (*allocate)(NewMemory*);
  void* (*release)(OldMemory*);
  void* (*schedule)(Task*);
  void* (*count_threads)(Query*);
};

struct Frame {
  size_t size;
  Extension* extension;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

// The call's one attribute is a plan by ffi.py: the number of values, a Source for each, then lists and strings.
struct Source {
  // a: an argument, r: a result, b: a result that the next one counts, t: a traced scalar among the arguments,
  // w: a word, p: a place in the plan, l: a list of later values, n: None
  int64_t kind;
  int64_t index;
  int64_t size;  // a list's length, or a buffer's dimensions: one more may make its elements wider than JAX's
  int64_t word;
};

OPKILN_PLUMBING bool succeeded(const Frame& frame, void* error) {
  OldError old{sizeof old, nullptr, error};
  if (error) frame.api->destroy_error(&old);
  return !error;
}

OPKILN_PLUMBING int64_t count_threads(void* pool) {
  const Frame& frame = *static_cast<Frame*>(pool);
  int64_t count = 1;
  Query query{sizeof query, nullptr, frame.context, &count};
  return succeeded(frame, frame.api->count_threads(&query)) ? count : 1;
}

OPKILN_PLUMBING bool lend_thread(void* pool, void (*work)(void*), void* context) {
  const Frame& frame = *static_cast<Frame*>(pool);
  Task task{sizeof task, nullptr, frame.context, work, context};
  return succeeded(frame, frame.api->schedule(&task));
}

OPKILN_PLUMBING bool allocate(void* erased, OpkilnBlock* block) {
  const Frame& frame = *static_cast<Frame*>(erased);
  NewMemory memory{sizeof memory, nullptr, frame.context, static_cast<size_t>(block->bytes), 16, nullptr};
  return succeeded(frame, frame.api->allocate(&memory)) && (block->data = memory.data);
}

OPKILN_PLUMBING void release(void* erased, OpkilnBlock* block) {
  const Frame& frame = *static_cast<Frame*>(erased);
  OldMemory memory{sizeof memory, nullptr, frame.context, static_cast<size_t>(block->bytes), block->data};
  succeeded(frame, frame.api->release(&memory));
}

inline namespace OPKILN_DETAIL_DEVICE {

OPKILN_PLUMBING int64_t read_scalar(const Buffer& buffer, void* stream) {
  union {
    int64_t word;
    int32_t integer;
    float real;
    double wide;
  } found{};
  const bool is_narrow = buffer.dtype == int32_dtype || buffer.dtype == float32_dtype;
  fetch(&found, buffer.data, is_narrow ? 4 : 8, stream);
  if (buffer.dtype == float32_dtype) found.wide = found.real;
  return buffer.dtype == int32_dtype ? found.integer : found.word;
}

OPKILN_PLUMBING void* handle(const OpkilnKernel& kernel, void* erased) {
  Frame& frame = *static_cast<Frame*>(erased);
  if (frame.extension && frame.extension->type == metadata_extension) {
    // The oldest version, which every jaxlib takes.
    frame.extension->metadata->version = {sizeof(Version), nullptr, 0, 1};
    frame.extension->metadata->traits = 0;
    return nullptr;
  }
  Query stream{sizeof stream, nullptr, frame.context, nullptr};
  if (void* error = is_gpu(device_type) ? frame.api->get_stream(&stream) : nullptr) return error;
  int64_t* const plan = frame.attributes.items[0]->data;
  auto* const values = static_cast<OpkilnValue*>(__builtin_calloc(static_cast<size_t>(*plan), sizeof(OpkilnValue)));
  for (int64_t index = 0; values && index < *plan; ++index) {
    const Source& source = reinterpret_cast<const Source*>(plan + 1)[index];
    OpkilnValue& value = values[index];
    Buffer** const buffer = (source.kind == 'r' || source.kind == 'b' ? frame.results : frame.arguments).items;
    value.size = value.ndim = source.size;
    value.scalar = source.kind == 't' ? read_scalar(*buffer[source.index], stream.answer) : source.word;
    value.flags = source.kind == 'n' ? OPKILN_ABSENT : 0;
    if (source.kind == 'p') value.data = plan + source.index;
    if (source.kind == 'l') value.data = values + source.index;
    if (source.kind == 'b') value.count = static_cast<int64_t*>(buffer[source.index + 1]->data);
    if (source.kind == 'a' || source.kind == 'r' || source.kind == 'b')
      value.data = buffer[source.index]->data, value.shape = buffer[source.index]->dims;
  }
  char text[OPKILN_ERROR_LENGTH];
  OpkilnCall call{values, stream.answer, -1, {nullptr, count_threads, lend_thread, &frame, 0}, text, {}};
  if constexpr (is_gpu(device_type)) call.allocator = {allocate, release, &frame};
  NewError error{sizeof error, nullptr, values ? text : "opkiln is out of memory.", unknown_error};
  const bool ran = values && kernel.run(&kernel, &call);
  __builtin_free(values);
  return ran ? nullptr : frame.api->create_error(&error);
}

}  // namespace OPKILN_DETAIL_DEVICE
}  // namespace xla
}  // namespace OPKILN_DETAIL
}  // namespace opkiln
