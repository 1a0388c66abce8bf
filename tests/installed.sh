#!/usr/bin/env bash
# A new user's first commands, outside the checkout and in a new environment. $1 is what pip installs.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
folder="$(mktemp -d)"
trap 'rm -rf "$folder"' EXIT
cd "$folder"

python3 -m venv env
env/bin/pip install --quiet --no-compile --constraint "$checkout/constraints.txt" "$1"
export PATH="$folder/env/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE

# The wheel carries its kernels, so nothing from here on may need a compiler.
export CC=no-such-compiler
PYTHONPATH="$checkout/tests" python -c "import tiny; tiny.save_model('tiny')"
printf 'text,label\r\n"Good, very good",joy\r\nToo bad,sadness\r\nAt last!,joy\r\nIt broke,sadness\r\n' >mine.csv
settings=(model.name=tiny data.train=mine.csv data.eval=mine.csv sampling.max_tokens=8 run.steps=2 output_dir=run)

grouptune init label
grouptune check label.toml "${settings[@]}"
grouptune train label.toml "${settings[@]}" 2>&1 | tee train.log
grep "cpu backend (" train.log
if grep "is not used" train.log; then exit 1; fi
grouptune doctor run --html report.html
grouptune export run mine
python -c "
from transformers import pipeline
print(pipeline('text-generation', 'mine')([{'role': 'user', 'content': 'Hello'}], max_new_tokens=3))"

# Only now come the extras, so that all of the above has worked without any.
env -u CC pip install --quiet --no-compile --constraint "$checkout/constraints.txt" openai reasoning-gym
python "$checkout/tests/every_recipe.py"
