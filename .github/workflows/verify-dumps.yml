name: Verify the dumps
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-24.04
    # Which steps fuse is the compiler's choice, and the dumps are GCC 12.2's.
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v6
      - run: ci/install.sh --cxx
      - run: make verify-dumps
      # Some tests need variants of the pin that the quick build in ci.yml lacks.
      - run: |
          pinned=$(make -s reference)
          PARITY_PINNED_LLAMA=$pinned make test
