#!/usr/bin/env bash
# Installs, on Debian or Ubuntu, what builds and emulates the other architectures, and any packages named.
#   ci/install.sh [--cxx | --ports] [PACKAGE...]
# --cxx adds their C++ compilers, which `make reference` needs, and --ports the compilers for RISC-V and WebAssembly.
set -euo pipefail
keys=cross_packages
case ${1:-} in
  --cxx) keys+='|cross_cxx_package'; shift ;;
  --ports) keys+='|port_packages'; shift ;;
esac
# With awk, since neither Python nor make need be here yet.
packages=$(awk -v host="[architecture.$(uname -m)]" -v keys="^($keys)\$" '
  /^\[/ { is_foreign = $1 != host }
  is_foreign && $1 ~ keys { sub(/#.*/, ""); gsub(/\[|\]|",?/, " "); for (i = 3; i <= NF; i++) printf "%s ", $i }
' "$(dirname "$0")/../kernels_c/targets.toml")
read -ra cross <<<"$packages"
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
as_root apt-get update -qq
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  build-essential pkg-config qemu-user "${cross[@]}" "$@" >/dev/null
