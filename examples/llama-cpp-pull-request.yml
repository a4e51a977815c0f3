# Copy this to .github/workflows/parity.yml in a fork of llama.cpp, and edit the marked line.
name: ops that changed
on: pull_request
permissions:
  contents: read

jobs:
  compare:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
        with:
          path: changed
          fetch-depth: 2
      # The checkout is the pull request merged into its base, so the first parent differs by this change alone.
      - run: git -C changed worktree add --detach ../base HEAD^
      - run: pipx install "git+${PARITY_REPOSITORY:?edit the workflow}"
        env:
          PARITY_REPOSITORY: "" # EDIT: the URL that you cloned parity from
      # With -g, which changes no code, the summary lists the changed lines that no case ran.
      - name: Build both alike
        run: |
          for tree in base changed; do
            cmake -S "$tree" -B "$tree/build" -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
              -DCMAKE_C_FLAGS=-g -DCMAKE_CXX_FLAGS=-g
            cmake --build "$tree/build" --target llama -j "$(nproc)"
          done
      # Commit a file from --write-known-failures at this path, and only failures that it does not list fail the job.
      - name: Compare
        run: |
          known="changed/.github/parity-known-failures-$RUNNER_ARCH.txt"
          touch "$known"
          parity compare base/build changed/build --known-failures "$known" --markdown "$GITHUB_STEP_SUMMARY"
