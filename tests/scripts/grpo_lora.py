import sys

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import think_format_reward

model_name, output_dir = sys.argv[1:3]
dataset = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"Write {n} letters."}], "wanted": n} for n in range(1, 9)]
)


def letters_reward(completions, wanted, **kwargs):
    counts = [sum(character.isalpha() for character in completion[0]["content"]) for completion in completions]
    return [-float(abs(count - n)) for count, n in zip(counts, wanted, strict=True)]


training_args = GRPOConfig(
    output_dir=output_dir,
    learning_rate=1e-3,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=3,
    num_generations=4,
    max_completion_length=8,
    reward_weights=[1.0, 0.5],
    beta=0.04,
    num_train_epochs=2,
    logging_steps=1,
    use_cpu=True,
    bf16=False,
)
trainer = GRPOTrainer(
    model=model_name,
    reward_funcs=[letters_reward, think_format_reward],
    args=training_args,
    train_dataset=dataset,
    peft_config=LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model(output_dir)
