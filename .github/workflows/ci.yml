name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The tests that simulate hosts make network namespaces, which needs root.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
        env:
          # PyPI's torch brings several gigabytes of CUDA libraries that the runner cannot use.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
