#!/usr/bin/env bash
# Everything that one machine can check, from a clean checkout. Needs Debian or Ubuntu, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
ci/install.sh --ports
tools=${XDG_CACHE_HOME:-$HOME/.cache}/parity/conda-b9222
if [ ! -x "$tools/bin/actionlint" ]; then
  micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge 'llama.cpp=9222=cpu*' actionlint
fi
export PARITY_CONDA_LLAMA=$tools WERROR=1

make lint
"$tools/bin/actionlint" .github/workflows/*.yml examples/*.yml
make asm
runnable=$(.venv/bin/python ci/matrix.py runnable)
make llamacpp-parity-full REQUIRE="$runnable"
# Our RISC-V build has no vector instructions, so one vector length says all.
.venv/bin/parity check --isa rv64gcv-128,wasm --require rv64gcv-128,wasm --effort quick
# For the tests of `parity.capture`. With PyTorch's CPU index in PIP_EXTRA_INDEX_URL, pip fetches no CUDA libraries.
.venv/bin/python -m pip install --quiet --editable '.[transformers]' torch==2.13.0
# With this set, the tests of our backend and of whole architectures run. A build that fails ends the script.
pinned=$(make -s reference ARGS=--quick)
PARITY_PINNED_LLAMA=$pinned make test REQUIRE="$runnable"
ci/versions.sh lowest part
ci/versions.sh newest part
