#!/usr/bin/env bash
# Checks the kernels under ASan and UBSan: ci/sanitize.sh COMPILER [ISA,ISA...]. The default is every native build.
set -euo pipefail
cd "$(dirname "$0")/.."
make .venv/installed
export CC=$1 PARITY_BUILD=$PWD/build/sanitized-$1
isas=${2:-$(.venv/bin/python ci/matrix.py native)}
export EXTRA_CFLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
if [[ $CC == *clang* ]]; then
  EXTRA_CFLAGS+=" -shared-libasan"
  runtime=$("$CC" -print-file-name="libclang_rt.asan-$(uname -m).so")
else
  runtime=$("$CC" -print-file-name=libasan.so)
fi
IFS=, read -ra rows <<<"$isas"
make -C kernels_c -j"$(getconf _NPROCESSORS_ONLN)" BUILD="$PARITY_BUILD" "${rows[@]}"

# The workers are plain Python, so ASan's runtime has to be there before they start. Python itself leaks by design.
for command in check replay; do
  LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 .venv/bin/parity "$command" --isa "$isas" --require "$isas"
done
