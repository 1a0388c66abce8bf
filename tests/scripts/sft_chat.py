import sys

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

model_name, output_dir = sys.argv[1:3]
dataset = Dataset.from_list(
    [
        {"messages": [{"role": "user", "content": f"Double {n}."}, {"role": "assistant", "content": str(2 * n)}]}
        for n in range(13)
    ]
)

training_args = SFTConfig(
    output_dir=output_dir,
    learning_rate=1e-3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_train_epochs=2,
    logging_steps=3,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    use_cpu=True,
    bf16=False,
)
trainer = SFTTrainer(model_name, args=training_args, train_dataset=dataset, eval_dataset=dataset.select(range(3)))
result = trainer.train()
trainer.log_metrics("train", result.metrics)
trainer.save_metrics("eval", trainer.evaluate())
trainer.save_state()
trainer.save_model(output_dir)
