#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and from a git URL, and trains the demo with each.
set -euo pipefail
root=$(cd "$(dirname "$(realpath "$0")")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export NO_GCE_CHECK=true PIP_QUIET=1 PIP_CONSTRAINT=$root/constraints.txt
unset PYTHONPATH
cd "$work"

"${PYTHON:-python3}" -m venv venv
export PATH=$work/venv/bin:$PATH
commit=$(git -C "$root" rev-parse HEAD)

install_and_train() {
  printf '\n== pip install %s\n' "$2"
  pip install "$2"
  mkdir "$1"
  (
    cd "$1"
    [[ $(python -c 'import tfmp; print(tfmp.__file__)') == "$work"/venv/* ]] || exit 1
    TFMP_CACHE_DIR=$PWD/cache tfmp train --config demo.yml --set train.max_steps=4 --set optimizer.warmup_steps=2
    test -d runs/demo/checkpoints/step-00000004
  )
  pip uninstall --yes tfmp  # its dependencies stay for the next install
}

mkdir source
git -C "$root" archive "$commit" | tar -x -C source
pip install build
python -m build --outdir dist source >/dev/null  # the wheel is built from the sdist, which checks that too
rm -r source

install_and_train from-wheel "$work"/dist/*.whl
install_and_train from-git "git+file://$root@$commit"
printf '\n== Passed\n'
