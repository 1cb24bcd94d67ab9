"""Adds a bias and applies an activation in one pass. It shows a string and an optional array."""

import opkiln

ext = opkiln.Extension("bias_act", ["bias_act.cpp", "bias_act.cu"], framework="portable", cuda="optional")

if __name__ == "__main__":
    import numpy as np

    x = np.float32([[-2, 1], [3, -4]])
    print(ext.ops.bias_act(x, np.float32([1, 2]), act="relu").tolist())
