// The reductions and scans of CUB's blocks and warps. As there, a reduction's result is the first thread's alone.
#pragma once

#include "../cooperative_groups.h"

#define CUB_VERSION 300000

// CUB's own operators before version 3, and those that it takes from libcu++ since.
#define OPKILN_COMBINATION(name, result)         \
  struct name {                                  \
    template <class T>                           \
    T operator()(const T& a, const T& b) const { \
      return result;                             \
    }                                            \
  };
namespace cuda {
template <class = void>
OPKILN_COMBINATION(maximum, a < b ? b : a)
template <class = void>
OPKILN_COMBINATION(minimum, b < a ? b : a)
namespace std {
template <class = void>
OPKILN_COMBINATION(plus, a + b)
}  // namespace std
}  // namespace cuda

namespace cub {

OPKILN_COMBINATION(Sum, a + b)
OPKILN_COMBINATION(Max, a < b ? b : a)
OPKILN_COMBINATION(Min, b < a ? b : a)
OPKILN_COMBINATION(ArgMax, b.value > a.value || (a.value == b.value && b.key < a.key) ? b : a)
OPKILN_COMBINATION(ArgMin, b.value < a.value || (a.value == b.value && b.key < a.key) ? b : a)
#undef OPKILN_COMBINATION

template <class Key, class Value>
struct KeyValuePair {
  Key key;
  Value value;
  KeyValuePair() = default;
  KeyValuePair(const Key& key, const Value& value) : key(key), value(value) {}
};

enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };

namespace detail {

// A group of `width` lanes, which need not be a power of two. Its collectives go through shuffles.
template <class T, int width>
class Warp {
 public:
  struct TempStorage {};
  explicit Warp(TempStorage&) {}

 protected:
  static constexpr int group = width & (width - 1) ? 32 : width;
  const int lane = cooperative_groups::thread_block().thread_rank() % 32, rank = lane % group;
  const unsigned mask = ~0u >> (32 - width) << (lane - rank);

  template <class Combine>
  T scanned(T value, Combine combine, opkiln::emulator::Site site) const {
    for (int by = 1; by < width; by *= 2)
      if (const T earlier = __shfl_up_sync(mask, value, by, group, site); rank >= by) value = combine(earlier, value);
    return value;
  }
};

// A block whose threads each leave a value in shared memory. Without storage of the caller's, it has its own.
template <class T, int threads>
class Block {
 public:
  struct TempStorage {
    alignas(T) char bytes[threads + 2][sizeof(T)];
  };
  Block() : Block(own()) {}
  explicit Block(TempStorage& storage) : slots(reinterpret_cast<T*>(storage.bytes)) {}

 protected:
  T* const slots;
  const int rank = cooperative_groups::thread_block().thread_rank();

  void share(const T& value, opkiln::emulator::Site site) const {
    if (rank >= threads) opkiln::emulator::fault(site, "the block has more threads than CUB's template was given");
    slots[rank] = value;
    __syncthreads(site);
  }

 private:
  static TempStorage& own() {
    static thread_local TempStorage storage;
    return storage;
  }
};

}  // namespace detail

template <class T, int width = 32>
struct WarpReduce : detail::Warp<T, width> {
  using detail::Warp<T, width>::Warp;

  template <class Combine>
  T Reduce(T value, Combine combine, int valid = width, OPKILN_SITE) const {
    for (int by = 1; by < width; by *= 2) {
      const bool has_later = this->rank + by < (valid < width ? valid : width);
      const T later = __shfl_sync(this->mask, value, this->rank + by * has_later, this->group, site);
      if (has_later) value = combine(value, later);
    }
    return value;
  }
  T Sum(T value, int valid = width, OPKILN_SITE) const { return Reduce(value, cub::Sum(), valid, site); }
};

template <class T, int width = 32>
struct WarpScan : detail::Warp<T, width> {
  using detail::Warp<T, width>::Warp;

  T Broadcast(T value, unsigned from, OPKILN_SITE) const {
    return __shfl_sync(this->mask, value, from, this->group, site);
  }
  template <class Combine>
  void InclusiveScan(T value, T& result, Combine combine, T& total, OPKILN_SITE) const {
    total = Broadcast(result = this->scanned(value, combine, site), width - 1, site);
  }
  template <class Combine>
  void InclusiveScan(T value, T& result, Combine combine, OPKILN_SITE) const {
    result = this->scanned(value, combine, site);
  }
  template <class Combine>
  void ExclusiveScan(T value, T& result, std::common_type_t<T> first, Combine combine, T& total, OPKILN_SITE) const {
    InclusiveScan(value, value, combine, total, site);
    const T earlier = __shfl_up_sync(this->mask, value, 1, this->group, site);
    result = this->rank ? combine(first, earlier) : first;
  }
  template <class Combine>
  void ExclusiveScan(T value, T& result, std::common_type_t<T> first, Combine combine, OPKILN_SITE) const {
    T total;
    ExclusiveScan(value, result, first, combine, total, site);
  }
  void InclusiveSum(T value, T& result, OPKILN_SITE) const { InclusiveScan(value, result, cub::Sum(), site); }
  void InclusiveSum(T value, T& result, T& total, OPKILN_SITE) const {
    InclusiveScan(value, result, cub::Sum(), total, site);
  }
  void ExclusiveSum(T value, T& result, OPKILN_SITE) const { ExclusiveScan(value, result, T{}, cub::Sum(), site); }
  void ExclusiveSum(T value, T& result, T& total, OPKILN_SITE) const {
    ExclusiveScan(value, result, T{}, cub::Sum(), total, site);
  }
};

template <class T, int x, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int y = 1, int z = 1>
struct BlockReduce : detail::Block<T, x * y * z> {
  using detail::Block<T, x * y * z>::Block;

  template <class Combine>
  T Reduce(T value, Combine combine, int valid = x * y * z, OPKILN_SITE) const {
    this->share(value, site);
    if (this->rank) return value;
    const int count = min(valid, x * y * z);
    for (int by = 1; by < count; by *= 2)
      for (int at = 0; at + by < count; at += 2 * by) this->slots[at] = combine(this->slots[at], this->slots[at + by]);
    return this->slots[0];
  }
  template <int count, class Combine>
  T Reduce(T (&values)[count], Combine combine, OPKILN_SITE) const {
    T own = values[0];
    for (int at = 1; at < count; ++at) own = combine(own, values[at]);
    return Reduce(own, combine, x * y * z, site);
  }
  T Sum(T value, int valid = x * y * z, OPKILN_SITE) const { return Reduce(value, cub::Sum(), valid, site); }
  template <int count>
  T Sum(T (&values)[count], OPKILN_SITE) const {
    return Reduce(values, cub::Sum(), site);
  }
};

// `Items` is one value or an array of them. A last argument gets the block's total, or is a function that makes of
// that total what comes before the block.
template <class T, int x, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int y = 1, int z = 1>
class BlockScan : public detail::Block<T, x * y * z> {
  static constexpr int threads = x * y * z;
  template <class Function>
  using IfCombines = std::enable_if_t<std::is_invocable_v<Function, T, T>>;

 public:
  using detail::Block<T, threads>::Block;

  template <class In, class Items, class Combine, class... Last>
  void InclusiveScan(const In& values, Items& results, Combine combine, Last&... last) const {
    scan<true>(values, results, nullptr, combine, last...);
  }
  template <class In, class Items, class Combine, class = IfCombines<Combine>, class... Last>
  void ExclusiveScan(const In& values, Items& results, const T& first, Combine combine, Last&... last) const {
    scan<false>(values, results, &first, combine, last...);
  }
  template <class In, class Items, class Combine, class Before, class = IfCombines<Combine>>
  void ExclusiveScan(const In& values, Items& results, Combine combine, Before& before) const {
    scan<false>(values, results, nullptr, combine, before);
  }
  template <class In, class Items, class... Last>
  void InclusiveSum(const In& values, Items& results, Last&... last) const {
    InclusiveScan(values, results, cub::Sum(), last...);
  }
  template <class In, class Items, class... Last>
  void ExclusiveSum(const In& values, Items& results, Last&... last) const {
    ExclusiveScan(values, results, T{}, cub::Sum(), last...);
  }

 private:
  template <bool is_inclusive, class In, class Items, class Combine, class... Last>
  void scan(const In& values, Items& results, const T* first, Combine combine, Last&... last) const {
    constexpr int count = sizeof(Items) / sizeof(T);
    constexpr bool asks = (... || std::is_invocable_v<Last, T>);
    T own[count], *const slots = this->slots, *const found = reinterpret_cast<T*>(&results);
    if constexpr (std::is_array_v<In>)
      for (int at = 0; at < count; ++at) own[at] = at ? combine(own[at - 1], values[at]) : values[0];
    else own[0] = values;
    this->share(own[count - 1], {});
    for (int at = 1; !this->rank && at < threads; ++at) slots[at] = combine(slots[at - 1], slots[at]);
    __syncthreads();
    if constexpr (asks) {
      if (this->rank < 32)
        if (const T before = (last(slots[threads - 1]), ...); !this->rank) slots[threads] = before;
      __syncthreads();
      first = slots + threads;
    } else {
      ((last = slots[threads - 1]), ...);
    }
    const bool has_before = first || this->rank;
    const T before = !this->rank ? (first ? *first : own[0])
                     : first     ? combine(*first, slots[this->rank - 1])
                                 : slots[this->rank - 1];
    for (int at = 0; at < count; ++at) {
      const int last_in = at - !is_inclusive;
      found[at] = last_in < 0 ? before : has_before ? combine(before, own[last_in]) : own[last_in];
    }
  }
};

}  // namespace cub
