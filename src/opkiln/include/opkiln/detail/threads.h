// What is behind opkiln::parallel_for.
#pragma once

#include <pthread.h>

#include "device.h"

namespace opkiln {
namespace OPKILN_DETAIL {

// On the heap, since a lent thread may arrive after the others have done all the work and left.
struct Loop {
  OpkilnPart part;
  void* context;
  int64_t next, end, step = 0;
  int64_t running = 0, holders = 1;
  bool failed = false;
  char error[OPKILN_ERROR_LENGTH] = "";
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t idle = PTHREAD_COND_INITIALIZER;

  static void run_part(int64_t first, int64_t last, void* erased) {
    Loop& loop = *static_cast<Loop*>(erased);
    try {
      loop.part(first, last, loop.context);
    } catch (...) {
      if (!__atomic_exchange_n(&loop.failed, true, __ATOMIC_RELAXED))
        __builtin_snprintf(loop.error, sizeof loop.error, "%s", what_was_thrown());
    }
  }

  void take_parts(bool await_others) {
    pthread_mutex_lock(&mutex);
    while (next < end) {
      const int64_t first = next, last = next = end - first > step ? first + step : end;
      ++running;
      pthread_mutex_unlock(&mutex);
      run_part(first, last, this);
      pthread_mutex_lock(&mutex);
      if (!--running) pthread_cond_signal(&idle);
    }
    while (await_others && running) pthread_cond_wait(&idle, &mutex);
    pthread_mutex_unlock(&mutex);
  }

  static void help(void* erased) {
    static_cast<Loop*>(erased)->take_parts(false);
    static_cast<Loop*>(erased)->let_go();
  }

  void let_go() {
    if (!__atomic_sub_fetch(&holders, 1, __ATOMIC_ACQ_REL)) delete this;
  }
};

inline bool start_helper(const OpkilnThreads& threads, Loop* loop) {
  if (threads.lend) return threads.lend(threads.pool, Loop::help, loop);
  pthread_t thread;
  const auto start = [](void* erased) -> void* { return Loop::help(erased), nullptr; };
  return !pthread_create(&thread, nullptr, start, loop) && (pthread_detach(thread), true);
}

OPKILN_PLUMBING void run_in_parts(int64_t begin, int64_t end, int64_t grain, OpkilnPart part, void* context) {
  OpkilnCall* const call = current_call;
  if (begin >= end) return;
  if (!call || end - begin <= grain) return part(begin, end, context);
  const OpkilnThreads& threads = call->threads;
  struct Held {
    Loop* loop;
    ~Held() { loop->let_go(); }
  } const held{new Loop{part, context, begin, end}};
  Loop& loop = *held.loop;

  current_call = nullptr;
  bool refused = false;
  if (threads.split) {
    refused = threads.split(begin, end, grain, Loop::run_part, &loop);
  } else {
    const int64_t allowed = threads.count ? threads.count(threads.pool) : threads.limit;
    const int64_t worthwhile = (end - begin - 1) / grain + 1, parts = allowed < worthwhile ? allowed : worthwhile;
    loop.step = (end - begin - 1) / (parts < 1 ? 1 : parts) + 1;
    for (int64_t helper = 1; helper < parts; ++helper) {
      __atomic_add_fetch(&loop.holders, 1, __ATOMIC_RELAXED);
      if (!start_helper(threads, &loop)) __atomic_sub_fetch(&loop.holders, 1, __ATOMIC_RELAXED);
    }
    loop.take_parts(true);
  }
  current_call = call;
  if (refused || loop.failed) fail("%s", refused ? "the framework could not run a parallel_for" : loop.error);
}

}  // namespace OPKILN_DETAIL
}  // namespace opkiln
