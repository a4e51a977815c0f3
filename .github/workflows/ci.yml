name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  isa-table:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.table.outputs.matrix }}
      runners: ${{ steps.table.outputs.runners }}
    steps:
      - uses: actions/checkout@v6
      - run: make .venv/installed
      - id: table
        run: |
          echo "matrix=$(.venv/bin/python ci/matrix.py jobs)" >>"$GITHUB_OUTPUT"
          echo "runners=$(.venv/bin/python ci/matrix.py runners)" >>"$GITHUB_OUTPUT"

  parity:
    name: ${{ matrix.isa }}, ${{ matrix.cc }}
    needs: isa-table
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.isa-table.outputs.matrix) }}
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - run: ci/install.sh clang
      - run: ci/job.sh ${{ matrix.isa }} ${{ matrix.cc }}
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: report-${{ matrix.isa }}-${{ matrix.cc }}
          path: build/report.*

  sanitizers:
    needs: isa-table
    strategy:
      fail-fast: false
      matrix:
        os: ${{ fromJSON(needs.isa-table.outputs.runners) }}
        cc: [gcc, clang]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - run: ci/install.sh clang libclang-rt-dev
      - run: ci/sanitize.sh ${{ matrix.cc }}

  tests:
    runs-on: ubuntu-24.04
    # This job builds the pinned llama.cpp, and holds it to dumps that are GCC 12.2's.
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v3
      - run: ci/full.sh
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  versions:
    strategy:
      fail-fast: false
      matrix:
        versions: [lowest, newest]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v3
      - run: ci/install.sh
      - run: ci/versions.sh ${{ matrix.versions }}
