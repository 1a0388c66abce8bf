"""Whether another version of transformers reads exported folders as the installed one does.

pip install --target old --no-deps transformers==4.57.6 "tokenizers<0.23" "huggingface_hub<1"
python benchmarks/older_transformers.py old
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

CHAT = [{"role": "user", "content": "Add 1234 and  56, naïvely.\n"}]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def read(folder: Path) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True))
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return {"ids": ids, "logits": model(torch.tensor([ids]), use_cache=False).logits[0, -1, :300].tolist()}


def read_all(work: Path) -> dict[str, Any]:
    """What this process's transformers makes of each folder in `work`, or the error that it raises."""
    results: dict[str, Any] = {"version": transformers.__version__}
    for folder in sorted(work.iterdir()):
        try:
            results[folder.name] = read(folder)
        except Exception as error:
            results[folder.name] = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:90]}"
    return results


def export_all(work: Path) -> None:
    """Export MODEL, and a tiny model of each family with other rotary frequencies than its class's default."""
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import tiny

    import grouptune

    grouptune.export(
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), work / "SmolLM2"
    )
    for family in tiny.SHARING | tiny.HYBRID:
        with tempfile.TemporaryDirectory() as start:
            config = json.loads(Path(tiny.save_model(start, family), "config.json").read_text())
            rope = config.get("rope_parameters") or {}
            for each in (rope, *rope.values()):
                if isinstance(each, dict) and "rope_theta" in each:
                    each["rope_theta"] /= 100
            Path(start, "config.json").write_text(json.dumps(config))
            grouptune.export(start, work / family)


def verdict(own: dict[str, Any], theirs: dict[str, Any] | str) -> str:
    if isinstance(theirs, str):
        return theirs
    if theirs["ids"] != own["ids"]:
        return "OTHER TOKENS"
    gap = (torch.tensor(own["logits"]) - torch.tensor(theirs["logits"])).abs().max()
    return "same" if gap < 1e-3 else f"OTHER LOGITS, by {gap:.2g}"


def main() -> None:
    if sys.argv[1] == "--read":
        print(json.dumps(read_all(Path(sys.argv[2]))))
        return
    with tempfile.TemporaryDirectory() as work:
        export_all(Path(work))
        own = read_all(Path(work))
        for packages in sys.argv[1:]:
            command, env = [sys.executable, __file__, "--read", work], os.environ | {"PYTHONPATH": packages}
            theirs = json.loads(subprocess.check_output(command, env=env, text=True).splitlines()[-1])
            print(f"transformers {theirs.pop('version')}")
            print("\n".join(f"  {name}: {verdict(own[name], result)}" for name, result in theirs.items()), flush=True)


if __name__ == "__main__":
    main()
