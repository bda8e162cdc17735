#!/usr/bin/env bash
# Runs docker/install.sh in a stand-in for an NGC image, then uses tfmp there on the CPU. Needs no Docker.
# Usage: tests/acceptance/check_container_install.sh [tensorflow|jax] [FOLDER]   (a given folder is kept, and used again)
set -euo pipefail
root=$(cd "$(dirname "$(realpath "$0")")/../.." && pwd)

framework=${1:-tensorflow}
case $framework in
  tensorflow)
    image=('tensorflow==2.17.*' 'tf_keras==2.17.*' 'numpy==1.26.*' 'protobuf<5')
    export TF_USE_LEGACY_KERAS=1
    ;;
  jax)
    image=('jax==0.11.*')
    export TFMP_BACKEND=jax  # as Dockerfile.jax does
    ;;
  *) echo "Usage: $0 [tensorflow|jax] [FOLDER]" >&2; exit 2 ;;
esac

find_python() {
  local candidate
  for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
    if "$candidate" -c '' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "This check needs Python 3.12. Install it, or name it in PYTHON." >&2
  return 1
}
step() { printf '\n== %s\n' "$1"; }
# Versions, and the time of each install record, which even a reinstall of the same version changes.
protected_packages() {
  find "$venv"/lib/python*/site-packages -maxdepth 2 -name RECORD -printf '%P %T@\n' |
    grep -E '^(tensorflow|tf_keras|jax|jaxlib|numpy|protobuf)-' | sort
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
venv=$(realpath -m "${2:-$work/venv}")
export NO_GCE_CHECK=true TFMP_CACHE_DIR=$work/cache TFDS_DATA_DIR=$work/tfds PIP_QUIET=1
unset PYTHONPATH
cd "$work"

step "A clean environment with ${image[*]}"
python=${PYTHON:-$(find_python)}
[[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
export PATH=$venv/bin:$PATH
pip install "${image[@]}"
protected_packages | tee before

step "docker/install.sh $framework"
PYTHON=$venv/bin/python "$root/docker/install.sh" "$framework"
if protected_packages | comm -23 before - | grep .; then
  echo "The install replaced the packages above." >&2
  exit 1
fi
PIP_QUIET=0 pip show triton | grep -E "^(Name|Version):"
if [[ $framework == jax ]]; then
  if [[ $(uname -m) == x86_64 ]] && protected_packages | grep '^tensorflow-'; then
    echo "The install added TensorFlow's GPU build." >&2
    exit 1
  fi
fi

step "Train, then resume on two replicas"
demo=(--config demo.yml --device cpu --set train.log_every=2 --set optimizer.warmup_steps=2)
tfmp train "${demo[@]}" --set train.max_steps=4
tfmp train "${demo[@]}" --set train.max_steps=8 --num_gpus 2
grep -q "\"backend\": \"$framework\"" runs/demo/metrics.jsonl
test -d runs/demo/checkpoints/step-00000008

step "Train transformer_big.yml, shrunk, on a local TFDS fixture"
python "$root/tests/tfds_fixture.py" "$TFDS_DATA_DIR"
cat >small.yml <<'YAML'
data: {vocab_size: 300, max_length: 32}
model: {encoder_layers: 1, decoder_layers: 1, hidden_size: 32, ffn_size: 64, heads: 2}
train: {batch_tokens: 256, effective_batch_tokens: 512, max_steps: 4, log_every: 2}
YAML
big=(--config transformer_big.yml small.yml --device cpu --precision fp16)
tfmp train "${big[@]}" --with_eval --nobaseline --num_gpus 2
grep -q '"event": "eval"' runs/transformer_big/metrics.jsonl

step "Check"
tfmp check "${big[@]}"

step "Translate"
printf '%s\n' "We will buy forty-two books." "He can sell ninety-one cups." >source.txt
tfmp translate --model_dir runs/demo --device cpu --input source.txt --output translated.txt
test "$(wc -l <translated.txt)" -eq 2

step "Import a T5, extend and fine-tune it with Muon and R-Drop, and export it"
tfmp import_hf --model "$root/tests/fixtures/huggingface/t5" --output_dir runs/t5
printf 'good day %s\tκαλή μέρα %s\n' {1..40} >greek.tsv
cat >greek.yml <<'YAML'
model_dir: runs/greek
data: {train: {path: greek.tsv}, extend_vocabulary: true, max_length: 32}
model: {dropout: 0.1}
optimizer: {name: muon}
train: {init_from: runs/t5, batch_tokens: 128, max_steps: 2, rdrop_weight: 1}
YAML
tfmp train --config finetune.yml greek.yml --device cpu
tfmp export --model_dir runs/greek --format huggingface --output_dir exported
grep -q 'λ\|u03bb' exported/tokenizer.json
tfmp export --model_dir runs/greek --format keras --output_dir keras
tfmp report runs/greek --output report.html

step "Passed"
