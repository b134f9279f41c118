#!/usr/bin/env bash
# Builds the source distribution, and from it a manylinux wheel for each Python. Each wheel is installed and tried.
#
#     .ci/dist.sh FOLDER_OF_UV_AND_AUDITWHEEL OUTPUT_FOLDER PYTHON...
set -euo pipefail
tools=$(realpath "$1")
output=$(realpath -m "$2")
checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$tools/uv" build --quiet --sdist --python "$tools/python" --out-dir "$scratch" "$checkout"
mkdir -p "$output"
cp "$scratch"/*.tar.gz "$output"

for python in "${@:3}"; do
    here=$(mktemp -d --tmpdir="$scratch")
    # This machine's compiler would link to this machine's glibc, which is newer than that of most clusters.
    CC=ziglang "$tools/uv" build --quiet --wheel --python "$python" --out-dir "$here/built" "$scratch"/*.tar.gz
    # The modules need only libc, so nothing is patched. It refuses a wheel in which nothing was compiled.
    "$tools/auditwheel" repair --patcher none --plat "manylinux_2_17_$(uname -m)" --only-plat \
        --wheel-dir "$here/checked" "$here"/built/*.whl 2>"$here/log" || { cat "$here/log"; exit 1; }
    "$tools/uv" venv --quiet --no-project --python "$python" "$here/venv"
    "$tools/uv" pip install --quiet --python "$here/venv" --only-binary :all: "$here"/checked/*.whl
    "$here/venv/bin/python" "$checkout/tests/installed.py"
    mv --verbose "$here"/checked/*.whl "$output"
done
