import asyncio
import time
from functools import cache

from grouptune.usercode import threads


def test_coroutines_that_start_together_share_one_event_loop(monkeypatch):
    async def own_loop():
        return asyncio.get_running_loop()

    new_loop = asyncio.new_event_loop
    monkeypatch.setattr(asyncio, "new_event_loop", lambda: time.sleep(0.1) or new_loop())
    monkeypatch.setattr(threads, "_event_loop", cache(threads._event_loop.__wrapped__))
    assert len(set(threads.map_concurrently(lambda _: threads.finished(own_loop()), range(4), concurrency=4))) == 1
