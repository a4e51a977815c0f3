#!/usr/bin/env bash
# One job of the CI matrix: ci/job.sh ISA COMPILER
set -euo pipefail
cd "$(dirname "$0")/.."
isa=$1
export CC=$2 WERROR=1
make .venv/installed
make -C kernels_c "$isa"
.venv/bin/python ci/check_asm.py build "$isa"

summary=${GITHUB_STEP_SUMMARY:-/dev/null}
if [[ ",$(.venv/bin/python ci/matrix.py runnable)," != *",$isa,"* ]]; then
  echo "::warning::$isa was built and disassembled, but SKIPPED: this CPU can neither run nor emulate it" | tee -a "$summary"
  exit 0
fi
trap 'cat build/report.md >>"$summary"' EXIT
effort=quick
[[ ",$(.venv/bin/python ci/matrix.py native)," == *",$isa,"* ]] && effort=standard
.venv/bin/parity check --isa "$isa" --require "$isa" --effort "$effort" \
  --html build/report.html --junit build/report.xml --markdown build/report.md
.venv/bin/parity replay --isa "$isa" --require "$isa"
