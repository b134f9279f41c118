#!/usr/bin/env bash
# Runs the accuracy and harmlessness tests as the user nobody, who may read less of /proc than root.
# That user may not be able to read the checkout or its Python, so both are copied.
# $1 is a Python's folder, $2 is uv, and the rest goes to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT

cp -r "$1" "$place/python"
cp -r instrument tests pyproject.toml "$place"
python=$place/python/bin/python
"$2" pip install --quiet --link-mode copy --python "$python" -r pyproject.toml --group test
echo "$place" >"$("$python" -c "import site; print(site.getsitepackages()[0])")/checkout.pth"
chown -R nobody "$place"

cd "$place"
setpriv --reuid nobody --regid nogroup --clear-groups env HOME="$place" USER=nobody LOGNAME=nobody \
    "$python" -m pytest -q -m "not component" -k "not dropping_privileges" \
    tests/accuracy tests/{processes,sampler}/test_harmless.py "${@:3}"
