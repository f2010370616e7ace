# The quick tests on three systems, the linter and the type checker. `.ci/run` has the full checks.
name: Tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  tests:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1" # the tests read and write their files in the default encoding
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -q -e ".[dev]" && pytest
      - run: ruff check . && ruff format --check . && mypy
        if: runner.os == 'Linux'
