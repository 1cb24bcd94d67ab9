// The entry for XLA's foreign function interface. Shapes and dtypes were checked when JAX traced the call.
#pragma once

#include "errors.h"

namespace opkiln {
namespace OPKILN_DETAIL {
// The leading fields of the structures of xla/ffi/api/c_api.h, which a test compares them with.
namespace xla {

constexpr int metadata_extension = 1, unknown_error = 2;

struct Version { size_t size; void *extension; int major_version, minor_version; };
struct Metadata { size_t size; Version version; uint32_t traits; };
struct Extension { size_t size; int type; Extension *next; Metadata *metadata; };
struct Buffer { size_t size; void *extension; int dtype; void *data; int64_t rank; const int64_t *dims; };
struct Buffers { size_t size; void *extension; int64_t count; int *types; Buffer **items; };
struct Scalar { int dtype; const void *value; };
struct Attributes { size_t size; void *extension; int64_t count; int *types; void *names; Scalar **items; };
struct NewError { size_t size; void *extension; const char *message; int code; };
struct OldError { size_t size; void *extension; void *error; };
struct Query { size_t size; void *extension; void *context; void *answer; };
struct Task { size_t size; void *extension; void *context; void (*task)(void *); void *data; };

struct Api {
  size_t size;
  void *extension;
  Version version;
  void *internal;
  void *(*create_error)(NewError *);
  void *get_message;
  void (*destroy_error)(OldError *);
  void *register_handler;
  void *(*get_stream)(Query *);
  void *unused[6];
  void *(*schedule)(Task *);
  void *(*count_threads)(Query *);
};

struct Frame {
  size_t size;
  Extension *extension;
  const Api *api;
  void *context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

OPKILN_PLUMBING bool succeeded(const Frame &frame, void *error) {
  OldError old{sizeof old, nullptr, error};
  if (error) frame.api->destroy_error(&old);
  return !error;
}

OPKILN_PLUMBING int64_t count_threads(void *pool) {
  const Frame &frame = *static_cast<Frame *>(pool);
  int64_t count = 1;
  Query query{sizeof query, nullptr, frame.context, &count};
  return succeeded(frame, frame.api->count_threads(&query)) ? count : 1;
}

OPKILN_PLUMBING bool lend_thread(void *pool, void (*work)(void *), void *context) {
  const Frame &frame = *static_cast<Frame *>(pool);
  Task task{sizeof task, nullptr, frame.context, work, context};
  return succeeded(frame, frame.api->schedule(&task));
}

OPKILN_PLUMBING void *handle(const OpkilnKernel &kernel, void *erased) {
  Frame &frame = *static_cast<Frame *>(erased);
  if (frame.extension && frame.extension->type == metadata_extension) {
    // The oldest version, which every jaxlib takes.
    frame.extension->metadata->version = {sizeof(Version), nullptr, 0, 1};
    frame.extension->metadata->traits = 0;
    return nullptr;
  }
  OpkilnValue values[OPKILN_MOST_PARAMETERS];
  Buffer **argument = frame.arguments.items, **result = frame.results.items;
  Scalar **scalar = frame.attributes.items;
  for (int64_t index = 0; index < kernel.count; ++index) {
    const char role = kernel.parameters[index].role;
    if (role == 's') {
      __builtin_memcpy(&values[index].scalar, (*scalar++)->value, sizeof(int64_t));
      continue;
    }
    // An InOut is an argument and also a result, in one buffer.
    const Buffer &buffer = role == 'i' ? **argument : **result++;
    argument += role != 'o';
    values[index] = {buffer.data, buffer.dims, buffer.rank, 0, 0};
  }
  Query stream{sizeof stream, nullptr, frame.context, nullptr};
  if (void *error = kernel.owner->on_gpu ? frame.api->get_stream(&stream) : nullptr) return error;
  char text[OPKILN_ERROR_LENGTH];
  OpkilnCall call{values, stream.answer, -1, {nullptr, count_threads, lend_thread, &frame, 0}, text};
  NewError error{sizeof error, nullptr, text, unknown_error};
  return kernel.run(&kernel, &call) ? nullptr : frame.api->create_error(&error);
}

}  // namespace xla
}  // namespace OPKILN_DETAIL
}  // namespace opkiln
