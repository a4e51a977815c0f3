# Copy this to .github/workflows/parity.yml in your repository, and edit the three marked lines.
name: llama.cpp parity
on: [push, pull_request]
permissions:
  contents: read

jobs:
  parity:
    strategy:
      fail-fast: false
      matrix:
        include: # EDIT: the labels under [builds] in your manifest, each on a machine that can run it
          - { build: avx2, os: ubuntu-24.04 }
          - { build: neon-dotprod, os: ubuntu-24.04-arm }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - run: pipx install "git+$PARITY_REPOSITORY"
        env:
          PARITY_REPOSITORY: ${{ vars.PARITY_REPOSITORY }} # EDIT: the URL that you cloned parity from
      - run: make ${{ matrix.build }} # EDIT: what builds your library
      - run: >
          parity check --kernels kernels.toml --isa ${{ matrix.build }} --require ${{ matrix.build }}
          --markdown "$GITHUB_STEP_SUMMARY" --html parity.html --junit parity.xml
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: parity-${{ matrix.build }}
          path: parity.*ml
