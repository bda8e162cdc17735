#!/usr/bin/env bash
# Installs what it needs, then runs the linters and the tests on both engines. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
export PATH="$PWD/.venv/bin:$PATH" NO_GCE_CHECK=true
python -m compileall -q tfmp  # or under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would

# Keras takes one backend a process, so the tests run in two lanes, which take about as long as each other.
other_lane() {
  local failed=0
  { ruff check . && ruff format --check . && mypy && lint-imports --no-logo; } || failed=1
  tier "Without a framework" --fast "$@" || failed=1
  tier "JAX engine" --backend jax -m engine "$@" || failed=1
  tier "On one engine" -m "(framework or waits) and not engine" "$@" || failed=1
  return "$failed"
}

tier() {
  echo "== $1"
  pytest -q -p no:cacheprovider "${@:2}" || [ $? -eq 5 ]  # 5: the arguments chose no test of this tier
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export JAX_COMPILATION_CACHE_DIR="$work/jax" JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
other_lane "$@" >"$work/log" 2>&1 &
status=0
tier "TensorFlow engine" -m "engine or gpu" "$@" || status=1
wait $! || status=1
cat "$work/log"
exit "$status"
