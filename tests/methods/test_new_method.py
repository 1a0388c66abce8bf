"""A new method needs one folder, and its name in the registry. The code is that of docs/internals.md."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import grouptune

PAGE = (Path(__file__).parents[2] / "docs" / "internals.md").read_text(encoding="utf-8")
SETTINGS, METHOD = re.findall("```python\n(.*?)```", PAGE, re.DOTALL)
PROGRAM = """
import sys, types, grouptune.methods
folder, model, registry = sys.argv[1:]
grouptune.methods.__path__.append(folder)
edited = sys.modules["grouptune.methods.settings"] = types.ModuleType("settings")
exec(open(registry).read().replace('FOLDERS = (', 'FOLDERS = ("simpo", '), vars(edited))

rows = [{"prompt": prompt, "chosen": "x", "rejected": "yz"} for prompt in "cde"]
recipe = {"method": "simpo", "output_dir": folder + "/run", "model": {"name": model, "dtype": "float32"}}
recipe |= {"data": {"train": rows[1:], "eval": rows[:1]}, "simpo": {"margin": 2.0}, "run": {"steps": 2}}
log = grouptune.train(recipe, "optimizer.learning_rate=1e-2").log_history
print(*(row["eval_loss"] for row in log if "eval_loss" in row))
try:
    grouptune.train(recipe, "method=dpo", f"output_dir={folder}/other")
except grouptune.InputError as error:
    print(error)
"""


def test_a_method_in_a_new_folder_trains_and_evaluates_with_keys_of_its_own(tmp_path, model_folder):
    (tmp_path / "simpo").mkdir()
    for name, text in {"__init__": "", "settings": SETTINGS, "method": METHOD}.items():
        (tmp_path / "simpo" / f"{name}.py").write_text(text)
    registry = Path(grouptune.__file__).parent / "methods/settings.py"
    command = [sys.executable, "-c", PROGRAM, tmp_path, model_folder, registry]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    losses, refusal = done.stdout.splitlines()[-2:]
    before, after = map(float, losses.split())

    model, encode = AutoModelForCausalLM.from_pretrained(model_folder), tiny.make_tokenizer().encode
    good, bad = (tiny.stock_logprobs(model, [tiny.episode(encode("c"), [*encode(text), 2])]) for text in ("x", "yz"))
    assert before == pytest.approx(torch.nn.functional.softplus(2 + bad.mean() - good.mean()).item(), rel=1e-5)
    assert after < before - 0.1
    assert "simpo.margin does nothing for the method dpo" in refusal
