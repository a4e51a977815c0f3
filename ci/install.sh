#!/usr/bin/env bash
# Installs, on Debian or Ubuntu, what builds and emulates the other architecture, and any packages named.
set -euo pipefail
if [ "$(uname -m)" = aarch64 ]; then
  cross=(gcc-x86-64-linux-gnu libc6-dev-amd64-cross)
else
  cross=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
fi
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
as_root apt-get update -qq
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  build-essential pkg-config qemu-user "${cross[@]}" "$@" >/dev/null
