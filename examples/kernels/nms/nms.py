"""Non-maximum suppression of boxes. It shows an output whose length depends on the data."""

import opkiln

ext = opkiln.Extension("nms", ["nms.cpp", "nms.cu"], framework="portable", cuda="optional")

if __name__ == "__main__":
    import jax
    import numpy as np

    boxes, scores = np.float32([[0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]]), np.float32([0.5, 0.9, 0.7])
    keep, count = jax.jit(ext.ops.nms.padded)(boxes, scores)
    print(ext.ops.nms(boxes, scores).tolist(), keep.tolist(), count.item())
