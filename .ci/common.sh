# What .ci/run and .ci/release share. They need Python, a C++ compiler and git.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT
step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

if [ -z "${FASTCTC_TEST_DATA:-}" ] && [ -d ../shared/data ]; then
  FASTCTC_TEST_DATA=$(cd ../shared/data && pwd)
  export FASTCTC_TEST_DATA
fi
export FASTCTC_CUDA_ARCHS=90
unset PYTHONDONTWRITEBYTECODE # or every process that a test starts would compile torch again

# uv installs several times faster than pip, and downloads while it compiles.
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install -q uv
install() { "$work/tools/bin/uv" pip install -q ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} "$@"; }

# Replaces the environment with an empty one.
new_environment() {
  rm -rf "$work/env"
  "$work/tools/bin/python" -m venv --without-pip "$work/env"
  . "$work/env/bin/activate"
}

# The checkout, and the releases that it is developed with.
install_for_tests() {
  install --refresh-package fastctc -e ".[test,lint]" torch==2.13.0 triton==3.7.1 \
    torch_complex typeguard
  install --no-deps espnet==202511 # with those two, enough to build its models
}
