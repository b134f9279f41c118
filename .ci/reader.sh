#!/usr/bin/env bash
# Tests the stack reader on the Python $1, in a copy of the checkout where nothing else is compiled.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
uv=$checkout/.venv/bin/uv
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

git -C "$checkout" ls-files -z --cached --others --exclude-standard | tar -C "$checkout" --null -cT - | tar -x
"$uv" venv --quiet --python "$1" .venv
INSTRUMENT_PURE_PYTHON=1 "$uv" pip install --quiet --python .venv --editable . --group test
headers=$(.venv/bin/python -c "import sysconfig; print(sysconfig.get_path('include'))")
cc -O2 -Wall -Werror -shared -fPIC -I "$headers" instrument/_remote/frames.c -o instrument/_remote/frames.so
.venv/bin/python -c "from instrument._remote.access import why_no_reader as why; assert not why(), why()"
.venv/bin/python -m pytest -q tests/stacks/test_reader.py
