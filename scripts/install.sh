#!/usr/bin/env bash
# Makes .venv and installs tfmp there at the tested versions. Usage: scripts/install.sh [EXTRAS]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/find_python.sh

if [ ! -x .venv/bin/pip ]; then
  python=${PYTHON:-$(find_python 3.12 3.13 3.11 3)}
  "$python" -m venv .venv
fi

target=".${1:+[$1]}"
stamp=".venv/.installed-$(cat pyproject.toml constraints.txt <(echo "$PWD $target") | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
  echo "Installing tfmp into .venv; this takes a few minutes" >&2
  .venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable "$target"
  # On all cores, unlike pip. Some packages ship files that are not meant to compile.
  .venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib || true
  touch "$stamp"
fi
