#!/usr/bin/env bash
# The slow checks that CI leaves out: over an hour on 2 cores. The GPU's are in docs/performance.md.
# It needs Chromium, debootstrap and root, and downloads models from Hugging Face.
# Usage: scripts/acceptance.sh [SOURCE_TEXT TARGET_TEXT]   (with real text, the large corpus is checked too)
set -euo pipefail
texts=()
for text in "$@"; do texts+=("$(realpath "$text")"); done
cd "$(dirname "$0")/.."
scripts/install.sh dev
export PATH="$PWD/.venv/bin:$PATH" NO_GCE_CHECK=true
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

pytest -q --slow --backend tensorflow
pytest -q --slow --backend jax -m engine
tfmp train --config demo.yml --device cpu --model_dir "$scratch/demo" --with_eval
python scripts/show_demo.py "$scratch/demo"
tfmp report "$scratch/demo" --output "$scratch/report.html"
python tests/acceptance/check_report.py "$scratch/report.html"
python tests/acceptance/check_translation_memory.py "$scratch/demo"
python benchmarks/time_input.py
python tests/acceptance/check_kills.py
python -m venv "$scratch/peer"
grep -v '^triton==' constraints.txt >"$scratch/constraints.txt"  # PyTorch pins its own
"$scratch/peer/bin/pip" install --quiet --constraint "$scratch/constraints.txt" ".[pickle]" transformers peft
python tests/acceptance/check_huggingface.py "$scratch/peer/bin/python"
tests/acceptance/check_wheel.sh
tests/acceptance/check_installs.sh
python tests/acceptance/check_containers.py
if [ ${#texts[@]} -gt 0 ]; then
  python tests/acceptance/check_large_corpus.py "${texts[@]}"
fi
tfmp import_hf --model google-t5/t5-small --output_dir "$scratch/t5" --source_prefix "translate English to German: "
for stem in data/{multi30k,wmt-news}/val; do  # where the fine-tuning recipe keeps them
  if [ -f "$stem.en" ]; then python tests/acceptance/check_sentence_splitting.py "$scratch/t5" "$stem"; fi
done
if [ -f data/wmt-news/val.en ]; then python tests/acceptance/check_flags.py data/wmt-news/val en de; fi
if [ -f data/multi30k/train.en ]; then
  python tests/acceptance/check_client_job.py "$scratch/t5" data/multi30k "$scratch/client"
  python tests/acceptance/check_language_model.py "$scratch/peer/bin/python" data/multi30k "$scratch/smol"
fi
