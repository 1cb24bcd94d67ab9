#include "pool.h"

void pool(In<float> x, List<int64_t> window, List<int64_t> stride, Mode mode, Out<float> y) {
  const Pool reduce(window, stride, mode);
  const int64_t rows = y.shape(-2), columns = y.shape(-1);
  opkiln::parallel_for(0, y.size() / columns, 4096 / columns, [&](int64_t first, int64_t last) {
    for (int64_t line = first; line < last; ++line)
      for (int64_t j = 0; j < columns; ++j) y(line, j) = reduce(x, line / rows, line % rows, j);
  });
}
OPKILN_OP(POOL_RULE, pool);
