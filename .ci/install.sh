#!/usr/bin/env bash
# Installs as a user would, outside the checkout, and runs the example: from a wheel that is built from the source
# distribution, and from a git URL on a machine with no compiler. $1 is uv.
set -euo pipefail
uv=$1
checkout=$(realpath "$(dirname "$0")/..")
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

# $1 is the environment, and $2 is how the hot path's file must end.
try_example() {
    "$1/bin/instrument" run "$checkout/examples/index_stdlib.py" --files 20 2>report
    grep -q "ast.parse  *20 " report || { cat report; exit 1; }
    "$1/bin/python" - <<PYTHON
import importlib.resources, instrument._capture.core.hot as hot
assert hot.__file__.startswith("$PWD") and hot.__file__.endswith("$2"), hot.__file__
assert importlib.resources.files("instrument").joinpath("py.typed").is_file()
PYTHON
    echo "$1: the example runs"
}

git clone --quiet "$checkout" source
"$uv" build --quiet --python "$checkout/.venv/bin/python" --out-dir dist source
"$uv" venv --quiet --python "$checkout/.venv/bin/python" wheel
"$uv" pip install --quiet --python wheel "$(echo dist/*.whl)[html]"
try_example wheel .so
wheel/bin/instrument report --html report.html

"$uv" venv --quiet --python "$checkout/.venv/bin/python" git
CC=false "$uv" pip install --quiet --refresh-package instrument-sdk --python git "git+file://$PWD/source"
try_example git .py
