"""Arguments: the model, the output folder and the batch size of each worker."""

import sys

from datasets import Dataset

from grouptune.trl import GRPOConfig, GRPOTrainer


def spread(completion_ids, **_):
    return [sum(ids) % 11 for ids in completion_ids]


config = GRPOConfig(
    sys.argv[2],
    per_device_train_batch_size=int(sys.argv[3]),
    num_generations=4,
    max_completion_length=6,
    max_steps=2,
    learning_rate=1e-2,
    adam_epsilon=1e-2,
    bf16=False,
    use_cpu=True,
)
trainer = GRPOTrainer(sys.argv[1], spread, config, Dataset.from_dict({"prompt": list("abcdef")}))
trainer.train()
trainer.save_model()
