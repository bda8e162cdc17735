#!/usr/bin/env bash
# Installs tfmp beside the framework that an image already has. Usage: docker/install.sh tensorflow|jax
set -euo pipefail
cd "$(dirname "$0")/.."

framework=${1:-}
python=${PYTHON:-python3}
# NVIDIA built these for one another and for its GPUs; a wheel from PyPI would undo that.
protected='^(tensorflow|tensorflow-cpu|tf-keras|jax|jaxlib|jax-cuda.*|numpy|protobuf|ml-dtypes|nvidia-.*)=='

fail() { echo "install.sh: $1" >&2; exit 2; }
pip() { "$python" -m pip --disable-pip-version-check "$@"; }
installed() { PIP_QUIET=0 pip list --format=freeze | tr '[:upper:]_' '[:lower:]-'; }
major_version() { sed -n "s/^$1==\([0-9]*\).*/\1/p" "$work/before"; }

[[ $framework == tensorflow || $framework == jax ]] || fail "name the image's framework: tensorflow or jax."
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  fail "tfmp needs Python 3.11 or newer. Choose a newer image, or name another Python in PYTHON."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
installed >"$work/before"
grep -q "^$framework==" "$work/before" || fail "$python has no $framework. Start from an image that has it."
grep -E "$protected" "$work/before" | grep -v '^nvidia-ml-py==' >"$work/pins"

"$python" - >"$work/requirements" <<'PYTHON'
import re, tomllib
with open("pyproject.toml", "rb") as stream:
    project = tomllib.load(stream)["project"]
requirements = project["dependencies"] + project["optional-dependencies"]["fused"]
print(*(line for line in requirements if not re.match(r"tensorflow(?![\w-])", line)), sep="\n")
PYTHON

if ! grep -qE '^tensorflow(-cpu)?==' "$work/before"; then
  # Only to read TFDS corpora. On Arm the plain wheel is the CPU build.
  printf '%s\n' 'tensorflow-cpu>=2.17; platform_machine == "x86_64"' \
    'tensorflow>=2.17; platform_machine != "x86_64"' >>"$work/requirements"
fi
protobuf=$(major_version protobuf)
if [[ -n $protobuf ]] && ((protobuf < 5)); then
  # Later releases accept protobuf 4 at install, and fail with it at import.
  echo 'tensorflow-metadata<=1.16.1' >>"$work/requirements"
fi
if [[ $(major_version numpy) == 1 ]]; then
  # Keras 3.16 accepts NumPy 1 at install, and cannot save a model with it.
  echo 'keras<3.16' >>"$work/requirements"
fi
pynvml=$(major_version pynvml)
if [[ -n $pynvml ]] && ((pynvml < 12)); then
  echo "install.sh: removing the old pynvml package, which would hide nvidia-ml-py's module of that name." >&2
  pip uninstall --yes pynvml
fi

pip install --constraint "$work/pins" --requirement "$work/requirements" ||
  fail "pip could not install tfmp's dependencies beside $(paste -sd' ' "$work/pins"). See its message above."
pip install --no-deps .

installed >"$work/after"
if changed=$(grep -vxFf "$work/after" "$work/pins"); then
  fail "the install replaced $(paste -sd' ' <<<"$changed")."
fi

# The image's user cannot write bytecode later, and without it every start compiles the framework anew.
"$python" - "$framework" <<'PYTHON'
import compileall, importlib.util, sys
compileall.compile_dir(importlib.util.find_spec(sys.argv[1]).submodule_search_locations[0], quiet=2)
PYTHON
# A clash of protobuf or NumPy versions shows only on import.
KERAS_BACKEND=$framework NO_GCE_CHECK=true TF_CPP_MIN_LOG_LEVEL=3 \
  "$python" -c 'import keras, pynvml, tensorflow_datasets.core, tensorflow_metadata.proto.v0.schema_pb2'
echo "install.sh: tfmp is installed; unchanged: $(grep -v '^nvidia-' "$work/pins" | paste -sd' ')"
