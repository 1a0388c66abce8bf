import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

model_name, output_dir, reward_model_name = sys.argv[1:4]
dataset = Dataset.from_dict({"prompt": [f"Summarise post {n}:" for n in range(6)]}).train_test_split(2, seed=0)

trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(model_name),
    processing_class=AutoTokenizer.from_pretrained(model_name, padding_side="left"),
    reward_funcs=reward_model_name,
    args=GRPOConfig(
        output_dir=output_dir,
        learning_rate=1e-3,
        num_generations=4,
        max_completion_length=6,
        max_steps=4,
        logging_steps=2,
        eval_strategy="steps",
        save_steps=2,
        save_total_limit=1,
        use_cpu=True,
        bf16=False,
    ),
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
)
trainer.train()
trainer.save_model()
