#!/usr/bin/env bash
# Installs the lower bound of every dependency and extra on the Python $1, and runs the tests that use them.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
uv=$checkout/.venv/bin/uv
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

git -C "$checkout" ls-files -z --cached --others --exclude-standard | tar -C "$checkout" --null -cT - | tar -x
"$uv" venv --quiet --python "$1" .venv
export INSTRUMENT_PURE_PYTHON=1

"$uv" pip install --quiet --python .venv --resolution lowest-direct --all-extras --requirements pyproject.toml
# The tests' own tools are the newest that leave those as they are. The oldest IPython is that of Google Colab.
"$uv" pip freeze --quiet --python .venv >lowest.txt
"$uv" pip install --quiet --python .venv --constraints lowest.txt --editable . --group test \
    "dask[array,dataframe]" duckdb jsonschema playwright polars ipython==7.34.0

# This Parsl's workers connect before they listen for that event. On a busy machine one can miss it, and never start.
probe=$(echo .venv/lib/python*/site-packages/parsl/executors/high_throughput/probe.py)
sed -i 's/socket.connect(url)/socket.get_monitor_socket(events=zmq.EVENT_CONNECTED); &/' "$probe"

tests=(
    tests/clusters/test_{dask,ray,parsl}.py
    tests/export/test_{encoding,protocol,variables}.py # the OTLP exporters, gRPC and requests
    tests/{capture,ecosystem}/test_provider.py         # OpenTelemetry's API and SDK
    tests/gpu/test_nvml_devices.py
    tests/views/test_{report,spans_command}.py # Rich and Arrow
)
left_out=(
    # These take the installed SDK for the reference, and an old one loses attributes and headers that we keep.
    random_calls programs_own_provider_sends an_enum equals_the_official_encoders_for_the_same_spans case5
    # Other people's instrumentations need a newer SDK.
    official_instrumentations official_threading langchains
    # These are slow, and use nothing of a dependency that the rest do not.
    the_example own_folders scaled_in outlive_the_cap
)
# Of these files, only the tests that use psutil, NVTX, Prometheus, Plotly and IPython.
files=(
    tests/accuracy/test_partial_kernel.py tests/sampler/test_monitor.py tests/capture/test_nvtx.py
    tests/gpu/dcgm/test_watch.py tests/views/test_html.py tests/ecosystem/test_notebook.py
)
chosen=(psutil_stands_in readings_bracket nsight_records prometheus otlp_gets a_browser_shows what_a_plain_one_does)

any_of() { printf '%s or ' "${@:2}" && echo "$1"; }
.venv/bin/python -m pytest -q -n 3 "${tests[@]}" -k "not ($(any_of "${left_out[@]}"))"
.venv/bin/python -m pytest -q -n 3 "${files[@]}" -k "$(any_of "${chosen[@]}")"
