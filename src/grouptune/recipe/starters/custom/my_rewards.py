def brevity(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
    """One number for each completion: here, higher the nearer it is to 20 words."""
    return [-abs(len(completion[0]["content"].split()) - 20) / 20 for completion in completions]
