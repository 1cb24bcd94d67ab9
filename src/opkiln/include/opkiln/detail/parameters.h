// The types that a kernel may take, besides numbers, enums and `const char *`.
#pragma once

#include "device.h"

namespace opkiln {

// A kernel in a .cu file may have the name of one in a .cpp file, and the linker must not merge the two.
inline namespace OPKILN_DETAIL_DEVICE {

// A number for each of an array's last axes, the last first. Device code cannot follow a pointer to the host's.
struct LastAxes {
  static constexpr int most = 8;
  int64_t from_end[most];

  // Those that the array lacks get `otherwise`.
  __attribute__((pure)) OPKILN_PER_ITEM static LastAxes of(const int64_t* numbers, int64_t ndim, int64_t otherwise) {
    LastAxes axes;
    for (int back = 0; back < most; ++back) axes.from_end[back] = back < ndim ? numbers[ndim - 1 - back] : otherwise;
    return axes;
  }

  // A plain index would move all the numbers from a GPU's registers to its memory.
  OPKILN_ANYWHERE int64_t at(int64_t back) const {
    int64_t found = 0;
    for (int each = 0; each < most; ++each) found = each == back ? from_end[each] : found;
    return found;
  }
};

// What every array has. A negative axis counts from the end.
template <class T>
class Shaped {
 public:
  Shaped() = default;
  explicit Shaped(const OpkilnValue& value)
      : data_(static_cast<T*>(value.data)),
        size_(value.size),
        ndim_(value.ndim),
        shape_(value.shape),
        sizes_(LastAxes::of(value.shape, value.ndim, 1)) {
#ifdef OPKILN_DEBUG
    __builtin_snprintf(name_, sizeof name_, "%s", value.name ? value.name : "");
#endif
  }

  OPKILN_ANYWHERE T* data() const { return data_; }
  OPKILN_ANYWHERE int64_t size() const { return size_; }
  OPKILN_ANYWHERE int64_t ndim() const { return ndim_; }
  OPKILN_ANYWHERE int64_t shape(int64_t axis) const { return size_at(axes_after("shape", axis)); }

 protected:
#ifdef OPKILN_DETAIL_ON_GPU
  OPKILN_ANYWHERE int64_t axes_after(const char*, int64_t axis) const {
    const int64_t back = axis < 0 ? -1 - axis : ndim_ - 1 - axis;
    if (back < 0 || back >= ndim_ || back >= LastAxes::most) OPKILN_DETAIL_TRAP();
    return back;
  }
  OPKILN_ANYWHERE int64_t size_at(int64_t back) const { return sizes_.at(back); }
#else
  OPKILN_ANYWHERE int64_t axes_after(const char* asker, int64_t axis) const {
    if (axis < -ndim_ || axis >= ndim_) detail::fail("%s(%ld) of an array with %ld dimension(s)", asker, axis, ndim_);
    return axis < 0 ? -1 - axis : ndim_ - 1 - axis;
  }
  OPKILN_ANYWHERE int64_t size_at(int64_t back) const { return shape_[ndim_ - 1 - back]; }
#endif

  T* data_;
  int64_t size_, ndim_;
  const int64_t* shape_;
  LastAxes sizes_;

#ifdef OPKILN_DEBUG
  char name_[32];  // a copy, for device code

  OPKILN_ANYWHERE void check_index(int64_t index, int64_t size, int64_t axis) const {
    if (index >= 0 && index < size) return;
#ifdef OPKILN_DETAIL_ON_GPU
    printf("index %ld of '%s' is out of bounds: it has %ld there\n", index, name_, size), OPKILN_DETAIL_TRAP();
#else
    if (axis < 0) detail::fail("index %ld of '%s' is out of bounds: it has %ld element(s)", index, name_, size);
    detail::fail("index %ld of '%s' is out of bounds: its axis %ld has the size %ld", index, name_, axis, size);
#endif
  }

  template <class... Indices>
  OPKILN_ANYWHERE void check(Indices... indices) const {
    const int64_t given[] = {static_cast<int64_t>(indices)..., 0}, count = sizeof...(Indices);
    int64_t leading = 1;  // the first index runs over all axes that the others leave
    for (int64_t back = count - 1; count && back < ndim_; ++back) leading *= back < LastAxes::most ? size_at(back) : 1;
    if (count < 2 || ndim_ > LastAxes::most) check_index(*given, size_, -1);
    else check_index(*given, leading, ndim_ > count ? ndim_ - count : 0);
    for (int64_t at = 1; at < count; ++at) check_index(given[at], sizes_.from_end[count - 1 - at], ndim_ - count + at);
  }
#else
  template <class... Indices>
  OPKILN_ANYWHERE void check(Indices...) const {}
#endif
};

// Dense and row-major.
template <class T>
class Array : public Shaped<T> {
 public:
  using Shaped<T>::Shaped;

  OPKILN_ANYWHERE T& operator[](int64_t index) const { return this->check(index), this->data_[index]; }
  OPKILN_ANYWHERE T* begin() const { return this->data_; }
  OPKILN_ANYWHERE T* end() const { return this->data_ + this->size_; }

  // With fewer indices than axes, the first runs over all the leading ones: x(row, j) suits x[..., d].
  template <class... Indices>
  OPKILN_ANYWHERE T& operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) <= LastAxes::most, "an array takes at most 8 indices");
    this->check(indices...);
    int64_t offset = 0;
    [[maybe_unused]] int back = sizeof...(Indices);
    ((offset = offset * this->sizes_.from_end[--back] + static_cast<int64_t>(indices)), ...);
    return this->data_[offset];
  }

  OPKILN_ANYWHERE int64_t stride(int64_t axis) const {
    int64_t product = 1;
    for (int64_t back = this->axes_after("stride", axis); back-- > 0;) product *= this->size_at(back);
    return product;
  }
};

// A view as the caller has it, of at most 8 dimensions. Indices mean what they do for a dense array.
template <class T>
class StridedArray : public Shaped<T> {
 public:
  StridedArray() = default;
  explicit StridedArray(const OpkilnValue& value)
      : Shaped<T>(value), strides_(LastAxes::of(value.strides, value.strides ? value.ndim : 0, 0)) {
    for (int64_t back = 0, step = 1; !value.strides && back < value.ndim; step *= this->sizes_.from_end[back++])
      strides_.from_end[back] = step;
  }

  OPKILN_ANYWHERE int64_t stride(int64_t axis) const { return strides_.at(this->axes_after("stride", axis)); }
  OPKILN_ANYWHERE T& operator[](int64_t index) const { return (*this)(index); }
  OPKILN_ANYWHERE T& operator()() const { return *this->data_; }

  template <class... Indices>
  OPKILN_ANYWHERE T& operator()(int64_t first, Indices... others) const {
    static_assert(sizeof...(Indices) < LastAxes::most, "an array takes at most 8 indices");
    constexpr int count = sizeof...(Indices);
    this->check(first, others...);
    int64_t offset = 0;
    [[maybe_unused]] int back = count;
    ((offset += strides_.from_end[--back] * static_cast<int64_t>(others)), ...);
    return this->data_[offset + (this->ndim_ <= count + 1 ? first * strides_.from_end[count] : unravel(first, count))];
  }

 private:
  // Apart, so that the compiler sees a plain multiplication in the loops that do not need it.
  OPKILN_DETAIL_HOST_APART OPKILN_ANYWHERE int64_t unravel(int64_t index, int64_t back) const {
    int64_t offset = 0;
    for (; back < this->ndim_ - 1; index /= this->size_at(back++))
      offset += index % this->size_at(back) * strides_.at(back);
    return offset + index * strides_.at(back);
  }

  LastAxes strides_;
};

template <class T>
struct In : Array<const T> {
  using Array<const T>::Array;
};

template <class T>
struct InOut : Array<T> {
  using Array<T>::Array;
};

template <class T>
struct StridedIn : StridedArray<const T> {
  using StridedArray<const T>::StridedArray;
};

template <class T>
struct StridedInOut : StridedArray<T> {
  using StridedArray<T>::StridedArray;
};

// Allocated for the kernel. It is not initialised, unless its shape has a `<=`: then it starts as zeros.
template <class T>
class Out : public Array<T> {
 public:
  Out() = default;
  explicit Out(const OpkilnValue& value) : Array<T>(value), count_(value.count), axis_(value.scalar) {}

  // Says how much of the `<=` axis is used, which is all of it at first. The array's shape and size stay.
  OPKILN_ANYWHERE void resize(int64_t used) const {
#ifdef OPKILN_DETAIL_ON_GPU
    *count() = used;
#else
    int64_t *const place = count(), room = this->shape(axis_);
    if (used < 0 || used > room) detail::fail("resize(%ld) of an output with room for %ld", used, room);
    detail::store(place, used, detail::is_gpu(detail::device_type) ? detail::own_call("resize").stream : nullptr);
#endif
  }

  // Where that number is, on the array's device: for an atomic addition, or a library such as CUB.
  OPKILN_ANYWHERE int64_t* count() const {
#ifndef OPKILN_DETAIL_ON_GPU
    if (!count_) detail::fail("resize() and count() are for an output whose shape has a <=, as in keep[<=n]");
#endif
    return count_;
  }

 private:
  int64_t *count_, axis_;
};

// An output that only the gradient sees.
template <class T>
struct Saved : Out<T> {
  using Out<T>::Out;
};

// An output that nobody sees.
template <class T>
struct Scratch : Out<T> {
  using Out<T>::Out;
};

// An input that may be None.
template <class T>
class Optional {
 public:
  Optional(const T& value, bool is_given) : value_(value), is_given_(is_given) {}

  OPKILN_ANYWHERE explicit operator bool() const { return is_given_; }
  OPKILN_ANYWHERE bool has_value() const { return is_given_; }
  OPKILN_ANYWHERE T value_or(const T& otherwise) const { return is_given_ ? value_ : otherwise; }
  OPKILN_ANYWHERE const T* operator->() const { return &**this; }
  OPKILN_ANYWHERE const T& operator*() const {
#ifndef OPKILN_DETAIL_ON_GPU
    if (!is_given_) detail::fail("the kernel reads an Optional that is None. Test it first: if (x) ...");
#endif
    return value_;
  }

 private:
  T value_;
  bool is_given_;
};

// Arrays, or numbers of type int64_t or double. The list itself is in the host's memory.
template <class T>
class List {
 public:
  struct Iterator {
    const OpkilnValue* item;
    T operator*() const { return T(*item); }
    Iterator& operator++() { return ++item, *this; }
    bool operator!=(Iterator other) const { return item != other.item; }
  };

  explicit List(const OpkilnValue& value) : items_(static_cast<const Item*>(value.data)), size_(value.size) {}

  int64_t size() const { return size_; }
  bool empty() const { return !size_; }
  T operator[](int64_t index) const {
    if (index < 0 || index >= size_) detail::fail("item %ld of a list of %ld", index, size_);
    return T(items_[index]);
  }
  auto begin() const { return Position{items_}; }
  auto end() const { return Position{items_ + size_}; }

 private:
  static constexpr bool has_numbers = std::is_arithmetic_v<T>;
  using Item = std::conditional_t<has_numbers, T, OpkilnValue>;
  using Position = std::conditional_t<has_numbers, const T*, Iterator>;
  const Item* items_;
  int64_t size_;
};

}  // namespace OPKILN_DETAIL_DEVICE
}  // namespace opkiln
