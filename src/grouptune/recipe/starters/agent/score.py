"""Score the agent on the test questions, with a model on any OpenAI-compatible server.

For the trained model:

    grouptune export runs/agent sql-model
    grouptune serve-model sql-model --port 8000
    python score.py http://127.0.0.1:8000/v1
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor

import company
from sql_agent import solve

EPISODES_AT_ONCE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the agent on the test questions.")
    parser.add_argument("base_url")
    parser.add_argument("--api-key", default="none")
    options, rows = parser.parse_args(), company.test()
    with ThreadPoolExecutor(EPISODES_AT_ONCE) as pool:
        answers = list(pool.map(lambda row: solve(row, options.base_url, options.api_key), rows))
    accuracy = sum(answer.strip() == row["answer"] for answer, row in zip(answers, rows, strict=True)) / len(rows)
    error = math.sqrt(accuracy * (1 - accuracy) / len(rows))
    print(f"accuracy {accuracy:.1%} ± {100 * error:.1f} on {len(rows)} questions")


if __name__ == "__main__":
    main()
