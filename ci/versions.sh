#!/usr/bin/env bash
# Runs the tests with other versions than `make test` gets. Needs micromamba.
#   ci/versions.sh lowest    the oldest Python, and the lowest version of each dependency, that pyproject.toml allows
#   ci/versions.sh newest    conda-forge's newest Python
# With `part` after that, only the tests in ci/every_dependency.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
  lowest) python=python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml) resolution=lowest-direct ;;
  newest) python=python resolution=highest ;;
  *) echo "usage: $0 lowest|newest [part]" >&2; exit 2 ;;
esac
prefix=$PWD/build/python-$1
rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge --no-pyc "$python" uv
"$prefix/bin/uv" pip install --python "$prefix/bin/python" --resolution "$resolution" --editable '.[test]'
"$prefix/bin/python" --version

tests=()
if [ "${2:-}" = part ]; then mapfile -t tests < <(sed 's/ *#.*//; /^$/d' ci/every_dependency.txt); fi
unset PYTHONDONTWRITEBYTECODE
"$prefix/bin/python" -m pytest -q -n "${JOBS:-auto}" -p no:logging -p no:anyio "${tests[@]}"
