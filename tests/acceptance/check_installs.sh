#!/usr/bin/env bash
# Makes each of the README's installs afresh, at the newest versions that it allows, and checks that the fused kernels
# compile and the whole step lowers there. Needs no GPU, and 10 GB of disk.
# Usage: tests/acceptance/check_installs.sh [EXTRA [REQUIREMENT ...]]   (one install, as in: cuda 'triton==3.7.*')
set -euo pipefail
root=$(cd "$(dirname "$(realpath "$0")")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export NO_GCE_CHECK=true TFMP_CACHE_DIR=$work/cache
unset PYTHONPATH PIP_CONSTRAINT TRITON_INTERPRET
cd "$work"

check() {
  printf '\n== pip install ".[%s]" %s\n' "$1" "${*:2}"
  rm -rf venv cache
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip install --quiet "$root[$1]" "${@:2}"
  venv/bin/pip list --format=freeze | grep -E '^(tensorflow|jax|keras|triton|ctranslate2)==' | paste -sd' '
  case $1 in
    cuda) venv/bin/python "$root/tests/lowering.py" tensorflow ;;
    jax-cuda) venv/bin/python "$root/tests/lowering.py" jax ;;
    *)  # no kernels come with it
      venv/bin/tfmp export --model_dir "$root/tests/fixtures/format_1/run" --format ctranslate2 --output_dir exported
      ;;
  esac
}

if [ $# -gt 0 ]; then
  check "$@"
else
  for extra in $(grep -oP '^pip install "\.\[\K[\w-]+' "$root/README.md"); do
    check "$extra"
  done
fi
printf '\n== Passed\n'
