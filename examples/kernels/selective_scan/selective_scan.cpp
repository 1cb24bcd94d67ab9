#include "selective_scan.h"

template <class Work>
static void for_each(int64_t rows, int64_t columns, Work work) {
  opkiln::parallel_for(0, rows * columns, 64, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) work(i / columns, i % columns);
  });
}
