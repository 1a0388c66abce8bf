"""databricks-dolly-15k (Databricks, 2023, CC BY-SA 3.0) as conversations of two turns."""

from collections.abc import Iterator

import datasets

MAX_CHARACTERS = 3000


def conversations() -> Iterator[dict[str, list[dict[str, str]]]]:
    """The user gives the instruction, and after it any passage that it is about."""
    for row in datasets.load_dataset("databricks/databricks-dolly-15k", split="train"):
        question, answer = f"{row['instruction'].strip()}\n\n{row['context'].strip()}".strip(), row["response"].strip()
        if question and answer and len(question + answer) <= MAX_CHARACTERS:
            yield {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
