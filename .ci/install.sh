#!/usr/bin/env bash
# Installs as a user would, outside the checkout and with no compiler: from a wheel, and from a git URL. Each install
# must name the slow line of a job in an active conda environment of another version.
# $1 is the folder of uv and auditwheel, $2 the Python to install on, and $3 that conda environment.
set -euo pipefail
tools=$1 python=$2 conda=$3
checkout=$(realpath "$(dirname "$0")/..")
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

# A PATH with all of the system's programs but its compilers, assemblers and linkers.
mkdir programs
ln -s /usr/bin/* programs
rm -f programs/{,*-}{cc,gcc*,c++,g++*,clang*,as,ld,ld.*}

# $1 is a name for the install, and the rest goes to `uv tool install`.
try_install() {
    local home=$PWD/$1
    PATH=$PWD/programs UV_TOOL_DIR=$home/tools UV_TOOL_BIN_DIR=$home/bin \
        "$tools/uv" tool install --quiet --python "$python" "${@:2}"
    CONDA_PREFIX=$conda PATH=$conda/bin:$home/bin:$PWD/programs \
        "$home/tools/instrument-sdk/bin/python" "$checkout/tests/installed.py" instrument | tee said
    grep --quiet "a job on $("$conda/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')" said
}

git clone --quiet "$checkout" source
source/.ci/dist.sh "$tools" dist "$python"
try_install wheel "$(echo dist/*.whl)[html]"
wheel/bin/instrument run "$checkout/examples/index_stdlib.py" --files 20 2>report
wheel/bin/instrument report --full >>report
grep --quiet "ast.parse  *20 " report || { cat report; exit 1; }
wheel/bin/instrument report --html report.html

try_install git --refresh-package instrument-sdk "git+file://$PWD/source"
