"""A library that is large enough to be sliced, and yet compiles in a moment."""

PARTS = 40
API = """
    #pragma once
    namespace other { struct Item {}; inline int weigh(Item) { return 5; } }
    namespace big {
    inline int twice(int n) { return 2 * n; }
    inline int thrice(int n) { return 3 * n; }
    inline int line() { return __LINE__; }
    inline int weigh(int) { return 1; }
    template <class T> int total(T x) { return weigh(x); }
    template <class T> int size_of(T x) { return x.size(); }
    }
    namespace spare { inline int twice(int n) { return n + n; } struct Item {}; }
    static int helper() { return 6; }
    int exported() { return 7; }
    #define CHECK(condition) if (!(condition)) return -1
    #ifdef __CUDACC__
    template <class T> __device__ T square(T x) { return x * x; }
    __device__ int counter;
    struct Cell { __device__ int get(); };
    inline int Cell::get() { return 8; }
    __device__ inline int early() { __device__ int late(); return late(); }
    inline int late() { return 9; }
    #ifdef LATER
    template <class T> void fill_later(T *p);
    inline void fill_doubles(double *p) { fill_later(p); }
    #endif
    template <class T> __global__ void fill(T *p) { *p = square(T(threadIdx.x)); }
    template <class T> void fill_later(T *p) { fill<<<1, 1>>>(p); }
    #endif
"""


def write_library(project):
    """Returns the fields that an extension needs to include <big/all.h>."""
    for part in range(PARTS):
        text = f'inline const char *unused{part}() {{ return "{"x" * 40_000}"; }}\n'
        project.write(f"third_party/big/part{part}.h", text)
    project.write("third_party/big/api.h", API)
    includes = [f'#include "part{part}.h"\n' for part in range(PARTS)]
    project.write("third_party/big/all.h", "".join(includes) + '#include "api.h"\n')
    return {"include_dirs": ["third_party"]}
