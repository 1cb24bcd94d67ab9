name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container:
      image: python:3.11-bookworm
      options: --privileged  # the cluster tests make network namespaces, and others mount
    timeout-minutes: 40
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}  # optional: spares the download of torch's CUDA build
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # tests/stored runs the released commit's code
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  # One Linux job builds the wheel, and a Mac with no compiler in use runs it.
  wheel-for-macos:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install hatchling '.[cross]'
      - run: pip wheel --no-deps --no-build-isolation -w dist tests/platforms/package
        env:
          OPKILN_TARGET: macosx_11_0_arm64
      - uses: actions/upload-artifact@v4
        with:
          name: macos
          path: dist

  macos:
    needs: wheel-for-macos
    runs-on: macos-14
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: macos
          path: dist
      - run: pip install . dist/*.whl torch jax
      - run: for framework in numpy torch jax; do python tests/platforms/use.py "$framework"; done
