"""What each operator of features.cu must give, on a GPU and in the emulator alike."""

import ml_dtypes
import numpy as np
import torch

import opkiln

AT = np.arange(64)
LANE, WARP = AT % 32, AT // 32 * 32


def extension(**fields):
    return opkiln.Extension(
        "features", ["features.cu"], framework="portable", cudaflags=["--extended-lambda"], **fields
    )


def integers(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape, np.int32)


def bits(flags):
    return (flags.astype(np.int64) << np.arange(flags.shape[-1])).sum(-1).astype(np.int32)


def launches():
    return np.int32([5]), [[5 + 3 + 10 + 200 + 3000 + 11_000_000]]


def grid():
    w = np.int32([100_000, 10_000, 1000, 100, 10, 1])
    return w, [np.tensordot(w, np.indices((2, 3, 4, 3, 5, 7)), 1) + 2 + 5]


def shared():
    x = integers(5, 64)
    return x, [np.roll(x[:, ::-1], -33, 1) + (x > 0).sum(1, keepdims=True) + 100]


def warps():
    x = integers(64)
    own_warp = x.reshape(2, 32)[AT // 32]
    largest = np.where(np.arange(32) % 2 == AT[:, None] % 2, own_warp, -99).max(1)
    rows = [
        x[WARP + 5],
        x[AT // 8 * 8 + 3],
        x[AT - 3 * (AT % 16 >= 3)],
        x[AT + 3 * (LANE < 29)],
        x[AT ^ 6],
        bits(own_warp > 0),
        1 + (AT >= 32),
        bits(own_warp == x[:, None]),
        0 * AT,
        own_warp.sum(1),
        np.where(LANE < 4, own_warp[:, :4].min(1), largest),
    ]
    return x, [rows]


def atomics():
    x = integers(300, 64)
    return x, [[x.sum(), 9, -9, np.bitwise_xor.reduce(x.ravel()), x.size % 7, 0], x.sum()]


def numbers():
    x = np.random.default_rng(0).uniform(-4, 4, 64).astype(np.float32)
    word, half, last, wide = x.view(np.uint32), x.astype(np.float16), x[AT | 3], torch.tensor(x).double()
    leading = 32 - np.frexp(word.astype(float))[1]
    rows = [
        x[AT & ~3] + last,
        half * np.float16(1.1),
        half + last.astype(np.float16),
        x.astype(ml_dtypes.bfloat16).astype(float),
        (x * 200).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float),
        x.astype(ml_dtypes.float8_e5m2).astype(float),
        np.floor(x) + 100 * np.rint(x),
        np.bitwise_count(word) + 100 * leading + 10_000 * (leading + 1),
        (word >> 24) * 2 + (word >> 8 & 0xFF00),
        np.nextafter(x, np.float32(9)),
        x.clip(0.5) + x.clip(0, 1),
        wide.abs().rsqrt()
        + wide.exp()
        + (wide / 10).erfinv()
        + torch.special.ndtr(wide)
        + (wide * np.pi).sin(),
    ]
    return x, [[np.asarray(row, float) for row in rows]]


def groups():
    x = integers(64)
    tiles = x.reshape(8, 8)
    rows = [
        tiles.sum(1)[AT // 8],
        tiles.cumsum(1).ravel() + 1000 * (AT // 8),
        tiles[AT // 8, 2] + 1000 * bits(tiles > 0)[AT // 8],
        x[:50].max() * (AT == 0),
        x.cumsum() - x + 1000 * x.sum(),
        (x + 1).cumsum(),
        x.reshape(2, 32).sum(1)[AT // 32] * (LANE == 0),
        np.maximum.accumulate(x.reshape(4, 16), 1).ravel(),
    ]
    return x, [rows]


def parts():
    x, rank = integers(64), LANE // 3
    thirds = [x[WARP[at] : WARP[at] + 32][LANE[at] % 3 :: 3] for at in AT]
    rows = [
        [third.sum() for third in thirds],
        rank + [100 * len(third) for third in thirds] + 10_000 * (LANE % 3),
        [third[1] + 1000 * bits(third > 0) for third in thirds],
        x[AT - rank % 4 * 3],
        x.reshape(2, 16, 2).cumsum(1).ravel() + 1000 * (AT % 2 == 0),
        1 + 0 * AT,
    ]
    return x, [rows]


def casts():
    most = 2**32 - 1
    rows = [[0, 7, most, 0], [-1, 7, 2**31 - 1, -(2**31)], np.add([0, 15, most, 0], 11)]
    return np.float32([-1.5, 7.5, 1e20, -1e20]), [rows]


def total():
    x = integers(64, 256)
    return x, [x.sum()]


CASES = {
    case.__name__: case
    for case in (launches, grid, shared, warps, atomics, numbers, groups, parts, casts, total)
}


def check(ops, name, make=np.asarray):
    """Gives the results as lists."""
    x, expected = CASES[name]()
    found = getattr(ops, name)(make(x))
    found = [np.array(each.tolist()) for each in (found if isinstance(found, tuple) else [found])]
    if name == "numbers":  # its last row is of functions that a GPU approximates
        np.testing.assert_allclose(found[0][-1], expected[0].pop(), 1e-5, 1e-5)
        found = [found[0][:-1]]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)
    return [each.tolist() for each in found]
