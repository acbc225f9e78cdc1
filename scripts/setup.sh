#!/usr/bin/env bash
# Create a virtual environment with Fleetwing in it.   setup.sh FOLDER REQUIREMENT
set -euo pipefail
venv=$1 requirement=$2
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
install() { "$venv/bin/python" -m pip install --quiet --constraint constraints.txt "$@"; }

# On Linux the default torch brings gigabytes of CUDA libraries, which only a GPU can use.
if [ "$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then
  torch='torch==2.13.0+cpu'
  echo "No GPU found: installing the CPU build of torch."
  install "$torch" 2>/dev/null ||
    install "$torch" --index-url "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}" ||
    echo "No CPU build of torch could be had: installing the default one."
  # The kernels' tests compile with the oldest Triton that we support.
  install 'triton==3.6.*'
elif [ "$(uname)" = Linux ]; then
  # The release that the kernels are measured with, and the one whose Triton runs them all.
  echo "Installing torch for the GPU."
  install 'torch==2.11.*' || echo "torch 2.11 cannot be had: installing the newest that we support."
fi
echo "Installing Fleetwing into $venv."
install --editable "$requirement"
