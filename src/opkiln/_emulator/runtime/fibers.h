// Each CUDA thread is a fiber: a stack of its own, to which a core switches without the kernel of the system.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__SANITIZE_ADDRESS__)
#define OPKILN_HAS_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define OPKILN_HAS_ASAN 1
#endif
#endif

#ifdef OPKILN_HAS_ASAN
#include <sanitizer/asan_interface.h>
#define OPKILN_IF_ASAN(...) __VA_ARGS__
#else
#define OPKILN_IF_ASAN(...)
#endif

// Pushes the registers that a call must keep, notes the stack in `*from`, and pops them from the stack `to`.
extern "C" __attribute__((visibility("hidden"))) void opkiln_switch_stack(void** from, void* to);

#if defined(__x86_64__)
// It leaves by a jump: a `ret` to another caller would spoil the prediction of every later one.
__asm__(R"(
  .pushsection .text
  .globl opkiln_switch_stack
  .hidden opkiln_switch_stack
  .type opkiln_switch_stack, @function
opkiln_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  popq %rax
  jmp *%rax
  .popsection
)");
// In words: the saved registers, the place to go on at, and a null caller, which ends a backtrace.
constexpr size_t frame_words = 8, resume_word = 6;
#elif defined(__aarch64__)
__asm__(R"(
  .pushsection .text
  .balign 4
  .globl opkiln_switch_stack
  .hidden opkiln_switch_stack
  .type opkiln_switch_stack, %function
opkiln_switch_stack:
  sub sp, sp, #176
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]; str x30, [sp, #160]
  stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]; ldr x2, [sp, #160]
  ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #176
  ret x2
  .popsection
)");
constexpr size_t frame_words = 22, resume_word = 20;
#else
#error "CUDA can be emulated on x86-64 and aarch64 only"
#endif

namespace opkiln::emulator {

// More than the 512 KB that CUDA allows a thread. Only what is touched takes memory. The odd rest keeps the stacks'
// tops out of one another's lines in the cache.
constexpr size_t stack_bytes = (640 << 10) + 576;

inline void* new_context(char* stack, void (*entry)()) {
  void** const frame = reinterpret_cast<void**>(stack + stack_bytes) - frame_words;
  for (size_t word = 0; word < frame_words; ++word) frame[word] = nullptr;
  frame[resume_word] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace opkiln::emulator
