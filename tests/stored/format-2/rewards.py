def spread(completion_ids, **_):
    return [sum(ids) % 11 for ids in completion_ids]
