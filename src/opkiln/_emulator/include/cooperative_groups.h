// Blocks, and any part of a warp. A grid cannot wait for itself, since its blocks run in turn.
#pragma once

#include "cuda_runtime.h"

namespace cooperative_groups {

// A block, or else the lanes of `mask`.
class thread_group {
 public:
  thread_group(unsigned size, unsigned rank, unsigned mask) : size_(size), rank_(rank), mask_(mask) {}
  unsigned size() const { return size_; }
  unsigned num_threads() const { return size_; }
  unsigned thread_rank() const { return rank_; }
  void sync(OPKILN_SITE) const { mask_ ? __syncwarp(mask_, site) : __syncthreads(site); }

 protected:
  friend class coalesced_group;
  friend thread_group tiled_partition(const thread_group&, unsigned, opkiln::emulator::Site);

  // The bit of the member with a rank, or 0 if there is none.
  unsigned bit_of(unsigned rank) const {
    unsigned left = mask_;
    for (; left && rank; --rank) left &= left - 1;
    return left & -left;
  }

  unsigned size_, rank_, mask_;
};

struct thread_block : thread_group {
  thread_block()
      : thread_group(blockDim.x * blockDim.y * blockDim.z,
                     threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z), 0) {}
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};
inline thread_block this_thread_block() { return {}; }

struct grid_group {
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return blockIdx.x + 1ull * gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  }
  static unsigned long long num_threads() { return num_blocks() * thread_block().size(); }
  static unsigned long long size() { return num_threads(); }
  static unsigned long long thread_rank() {
    return block_rank() * thread_block().size() + thread_block().thread_rank();
  }
  __attribute__((error("a barrier of the whole grid cannot be emulated. Use two launches"))) static void sync();
};
inline grid_group this_grid() { return {}; }

inline thread_group tiled_partition(const thread_group& parent, unsigned size, OPKILN_SITE) {
  if (!size || size > 32 || (size & (size - 1)))
    opkiln::emulator::fault(site, "a tile's size must be a power of two up to 32");
  const unsigned rank = parent.rank_ % size;
  if (!parent.mask_) return {size, rank, ~0u >> (32 - size) << (parent.rank_ - rank) % 32};
  unsigned mask = 0;
  for (unsigned member = 0; member < size; ++member) mask |= parent.bit_of(parent.rank_ - rank + member);
  return {unsigned(__popc(mask)), rank, mask};
}

template <unsigned width, class Parent = void>
class thread_block_tile : public thread_group {
  static_assert(width && width <= 32 && !(width & (width - 1)),
                "only a tile of 1, 2, 4, 8, 16 or 32 threads can be emulated");

 public:
  explicit thread_block_tile(const thread_group& parent)
      : thread_group(tiled_partition(parent, width)),
        index_(parent.thread_rank() / width),
        count_((parent.size() + width - 1) / width) {}
  template <class Other>
  thread_block_tile(const thread_block_tile<width, Other>& same)
      : thread_group(same), index_(same.meta_group_rank()), count_(same.meta_group_size()) {}

  static constexpr unsigned size() { return width; }
  static constexpr unsigned num_threads() { return width; }
  unsigned meta_group_rank() const { return index_; }
  unsigned meta_group_size() const { return count_; }
  template <class T>
  T shfl(T value, int from, OPKILN_SITE) const {
    return __shfl_sync(mask_, value, from, width, site);
  }
  template <class T>
  T shfl_up(T value, unsigned by, OPKILN_SITE) const {
    return __shfl_up_sync(mask_, value, by, width, site);
  }
  template <class T>
  T shfl_down(T value, unsigned by, OPKILN_SITE) const {
    return __shfl_down_sync(mask_, value, by, width, site);
  }
  template <class T>
  T shfl_xor(T value, int bits, OPKILN_SITE) const {
    return __shfl_xor_sync(mask_, value, bits, width, site);
  }
  int any(int vote, OPKILN_SITE) const { return __any_sync(mask_, vote, site); }
  int all(int vote, OPKILN_SITE) const { return __all_sync(mask_, vote, site); }
  unsigned ballot(int vote, OPKILN_SITE) const { return __ballot_sync(mask_, vote, site) >> first(); }
  template <class T>
  unsigned match_any(T value, OPKILN_SITE) const {
    return __match_any_sync(mask_, value, site) >> first();
  }
  template <class T>
  unsigned match_all(T value, int& are_equal, OPKILN_SITE) const {
    return __match_all_sync(mask_, value, &are_equal, site) >> first();
  }

 private:
  int first() const { return __ffs(int(mask_)) - 1; }
  unsigned index_, count_;
};

template <unsigned width, class Parent>
thread_block_tile<width, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<width, Parent>(parent);
}

// Any lanes of a warp, ranked in their order.
class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(unsigned mask, unsigned index = 0, unsigned count = 1)
      : thread_group(__popc(mask), __popc(mask & (own_bit() - 1)), mask), index_(index), count_(count) {}
  coalesced_group(const thread_group& same, unsigned index, unsigned count)
      : coalesced_group(same.mask_, index, count) {}
  template <unsigned width, class Parent>
  coalesced_group(const thread_block_tile<width, Parent>& tile) : coalesced_group(tile, 0, 1) {}

  unsigned meta_group_rank() const { return index_; }
  unsigned meta_group_size() const { return count_; }
  template <class T>
  T shfl(T value, unsigned from, OPKILN_SITE) const {
    if (from >= size_) opkiln::emulator::fault(site, "a shuffle reads a rank that its group does not have");
    return __shfl_sync(mask_, value, __ffs(int(bit_of(from))) - 1, 32, site);
  }
  template <class T>
  T shfl_up(T value, unsigned by, OPKILN_SITE) const {
    return shfl(value, by <= rank_ ? rank_ - by : rank_, site);
  }
  template <class T>
  T shfl_down(T value, unsigned by, OPKILN_SITE) const {
    return shfl(value, by < size_ - rank_ ? rank_ + by : rank_, site);
  }
  int any(int vote, OPKILN_SITE) const { return __any_sync(mask_, vote, site); }
  int all(int vote, OPKILN_SITE) const { return __all_sync(mask_, vote, site); }
  unsigned ballot(int vote, OPKILN_SITE) const { return by_rank(__ballot_sync(mask_, vote, site)); }
  template <class T>
  unsigned match_any(T value, OPKILN_SITE) const {
    return by_rank(__match_any_sync(mask_, value, site));
  }
  template <class T>
  unsigned match_all(T value, int& are_equal, OPKILN_SITE) const {
    return by_rank(__match_all_sync(mask_, value, &are_equal, site));
  }

  // The members with this thread's label. Such parts are numbered by their first lanes, but those of a bool by it.
  template <class Label>
  coalesced_group part_with(Label label, opkiln::emulator::Site site) const {
    const unsigned same = __match_any_sync(mask_, label, site), first = same & -same;
    const unsigned firsts = __ballot_sync(mask_, first == own_bit(), site), count = __popc(firsts);
    if constexpr (std::is_same_v<Label, bool>) return coalesced_group(same, label && count == 2, count);
    return coalesced_group(same, __popc(firsts & (first - 1)), count);
  }

 private:
  static unsigned own_bit() { return 1u << thread_block().thread_rank() % 32; }
  unsigned by_rank(unsigned lanes) const {
    unsigned ranks = 0;
    for (unsigned rank = 0; rank < size_; ++rank) ranks |= unsigned((lanes & bit_of(rank)) != 0) << rank;
    return ranks;
  }
  unsigned index_, count_;
};

inline coalesced_group coalesced_threads(OPKILN_SITE) { return coalesced_group(__activemask(site)); }

inline coalesced_group tiled_partition(const coalesced_group& parent, unsigned size, OPKILN_SITE) {
  const thread_group tile = tiled_partition(static_cast<const thread_group&>(parent), size, site);
  return {tile, parent.thread_rank() / size, (parent.size() + size - 1) / size};
}

template <class Label>
coalesced_group labeled_partition(const coalesced_group& parent, Label label, OPKILN_SITE) {
  static_assert(std::is_integral_v<Label> || std::is_pointer_v<Label>, "a label must be an integer or a pointer");
  return parent.part_with(label, site);
}

inline coalesced_group binary_partition(const coalesced_group& parent, bool side, OPKILN_SITE) {
  return parent.part_with(side, site);
}

inline void sync(const thread_group& group, OPKILN_SITE) { group.sync(site); }

#define OPKILN_COMBINATION(name, result)            \
  template <class T>                                \
  struct name {                                     \
    T operator()(T a, T b) const { return result; } \
  };
OPKILN_COMBINATION(plus, a + b)
OPKILN_COMBINATION(less, b < a ? b : a)
OPKILN_COMBINATION(greater, a < b ? b : a)
OPKILN_COMBINATION(bit_and, a& b)
OPKILN_COMBINATION(bit_or, a | b)
OPKILN_COMBINATION(bit_xor, a ^ b)
#undef OPKILN_COMBINATION

template <class Tile, class T, class Combine>
T reduce(const Tile& tile, T value, Combine combine, OPKILN_SITE) {
  for (int bits = Tile::size() / 2; bits; bits /= 2) value = combine(value, tile.shfl_xor(value, bits, site));
  return value;
}

template <class Tile, class T, class Combine = plus<T>>
T inclusive_scan(const Tile& tile, T value, Combine combine = {}, OPKILN_SITE) {
  for (unsigned by = 1; by < tile.size(); by *= 2)
    if (const T earlier = tile.shfl_up(value, by, site); tile.thread_rank() >= by) value = combine(earlier, value);
  return value;
}

template <class T, class Combine>
T reduce(const coalesced_group& group, T value, Combine combine, OPKILN_SITE) {
  return group.shfl(inclusive_scan(group, value, combine, site), group.size() - 1, site);
}

template <class Tile, class T, class Combine = plus<T>>
T exclusive_scan(const Tile& tile, T value, Combine combine = {}, OPKILN_SITE) {
  const T earlier = tile.shfl_up(inclusive_scan(tile, value, combine, site), 1, site);
  return tile.thread_rank() ? earlier : T{};
}

}  // namespace cooperative_groups
