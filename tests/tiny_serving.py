"""A server on a tiny model, with its sampler in a thread, for tests that talk to it as a client."""

import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import openai
import tiny

from grouptune.data.chat.codec import Codec
from grouptune.models.loading.tool_template import with_tools
from grouptune.rollouts.text import answer_text, stop_rules
from grouptune.server.access import with_key
from grouptune.server.chat_model import ChatModel
from grouptune.server.dispatcher import Dispatcher
from grouptune.server.endless import answer_calls
from grouptune.server.hosting import Server
from grouptune.server.sessions import Session

CONTEXT = 1024
HELLO = [{"role": "user", "content": "Hello"}]


def make_codec(template=None):
    tokenizer = tiny.make_tokenizer(template or with_tools(tiny.CHAT_TEMPLATE))
    return Codec(tokenizer, frozenset([2]), context_length=CONTEXT)


@contextmanager
def serving(sampler, codec=None, key=None, kept_tokens=None, batch_size=8, **options):
    """Yield the address, the dispatcher and a client of a server that `sampler` writes for."""
    codec = codec or make_codec()
    rules = stop_rules(codec, [])
    session = Session(ChatModel(codec, "llama", partial(answer_text, codec, rules), name="tiny"))
    dispatcher, done = Dispatcher(session, kept_tokens), threading.Event()
    work = partial(answer_calls, sampler, dispatcher, rules, batch_size, lambda: not done.is_set())
    thread = threading.Thread(target=work, daemon=True)
    with Server(with_key(dispatcher, key), **options) as server:
        thread.start()
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=server.url, api_key=key or "none", max_retries=0, http_client=http) as client:
            ask = partial(client.chat.completions.create, model="any", messages=HELLO)
            try:
                yield SimpleNamespace(url=server.url, dispatcher=dispatcher, client=client, ask=ask, codec=codec)
            finally:
                done.set()
                dispatcher.wake()
                thread.join(60)


class Reciter:
    """Stands in for a sampler. Each answer is `text` and the end token, written once `gate` is open."""

    def __init__(self, codec):
        self.codec, self.text, self.requests, self.gate = codec, "Hi", [], threading.Event()
        self.gate.set()

    def generate(self, feed, how, rules, batch_size):
        while new := feed.take(0)[0]:
            self.requests += [completion.request for completion in new]
            self.gate.wait(60)
            for completion in new:
                tokens = [*self.codec.encode(self.text), 2]
                completion.extend(tokens, [-1.0] * len(tokens), [0.0] * len(tokens), rules)
                feed.give(completion)
