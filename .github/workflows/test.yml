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
