"""One step of a user's loop on each worker, with the model whole and then sharded."""

import os
import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "loops")]

import pytest
import tiny
from test_public_engine import PROMPTS, entangled, flat

from grouptune import Engine, InputError
from grouptune.trl import SFTConfig, SFTTrainer

model, folder = sys.argv[1:]
# With this epsilon, the first step of Adam is gradient / (|gradient| + 1), so errors in the gradient show.
optimizer = {"learning_rate": 1.0, "adam_epsilon": 1.0, "max_grad_norm": 0.0}
for name in ("whole", "sharded"):
    engine = Engine(model, device="cpu", dtype="float32", optimizer=optimizer, token_budget=40, shard=name == "sharded")
    engine.forward_backward(flat(engine.sample(PROMPTS, n=3, max_tokens=6)), entangled)
    engine.step()
    engine.save(Path(folder) / name)

rank = int(os.environ["RANK"])
with pytest.raises(InputError, match="different prompts"):
    engine.sample(PROMPTS[rank:])
with pytest.raises(InputError, match="different weights"):
    Engine(tiny.make_model(seed=rank), tokenizer=tiny.make_tokenizer(), adapter={})
with pytest.raises(InputError, match="different rows"):
    SFTTrainer(model, SFTConfig(f"{folder}/script", use_cpu=True), train_dataset=[{"text": f"row {rank}"}] * 4).train()
