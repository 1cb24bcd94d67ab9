// The slicer is compiled during a user's first build, and <vector> and <unordered_map> would triple that wait.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

using Index = uint32_t;

// The exit status for a text that is to be compiled as it is.
constexpr int REFUSED = 3;

[[noreturn]] inline void refuse(const char* reason) {
  fprintf(stderr, "%s\n", reason);
  exit(REFUSED);
}

inline void* allocated(void* memory) {
  if (!memory) refuse("there is too little memory");
  return memory;
}

// For plain values. Its memory is freed when the process ends.
template <class T>
struct Vector {
  T* items = nullptr;
  Index size = 0, capacity = 0;

  __attribute__((always_inline)) T& operator[](Index at) const { return items[at]; }
  T* begin() const { return items; }
  T* end() const { return items + size; }
  T& last() const { return items[size - 1]; }

  void reserve(Index count) {
    if (count <= capacity) return;
    capacity = count + count / 2;
    items = static_cast<T*>(allocated(realloc(items, sizeof(T) * capacity)));
  }

  Index add(const T& item) {
    if (size == capacity) reserve(size + 4);
    items[size] = item;
    return size++;
  }
};

// Maps a pair of indices, not both zero, to an index. Zero stands for a missing value.
class PairMap {
 public:
  Index find(Index first, Index second) const { return capacity_ ? slot(first, second).value : 0; }

  void set(Index first, Index second, Index value) {
    if (2 * count_ >= capacity_) grow();
    Slot& found = slot(first, second);
    count_ += !found.value;
    found = {first, second, value};
  }

 private:
  struct Slot {
    Index first, second, value;
  };

  Slot& slot(Index first, Index second) const {
    Index at = ((uint64_t{first} << 32 | second) * 0x9E3779B97F4A7C15) >> 32;
    for (;; ++at) {
      Slot& found = slots_[at & (capacity_ - 1)];
      if (!found.value || (found.first == first && found.second == second)) return found;
    }
  }

  void grow() {
    Slot *old = slots_, *old_end = slots_ + capacity_;
    capacity_ = capacity_ ? 4 * capacity_ : 1024;
    slots_ = static_cast<Slot*>(allocated(calloc(capacity_, sizeof(Slot))));
    for (Slot* each = old; each != old_end; ++each)
      if (each->value) slot(each->first, each->second) = *each;
    free(old);
  }

  Slot* slots_ = nullptr;
  Index count_ = 0, capacity_ = 0;
};

inline bool starts_with(const char* text, const char* start) { return !strncmp(text, start, strlen(start)); }
