"""Runs `grouptune serve-model`, in which a saved model answers any OpenAI client."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path

from grouptune.core import interrupts
from grouptune.core.errors import InputError
from grouptune.engine.sampling.draws import Distribution
from grouptune.models.loading.sources import Source
from grouptune.rollouts.text import answer_text, codec_for, stop_rules
from grouptune.runs.lineage import run_of
from grouptune.server.access import require_key, with_key
from grouptune.server.chat_model import ChatModel
from grouptune.server.dispatcher import Dispatcher
from grouptune.server.endless import answer_calls
from grouptune.server.errors import ApiError
from grouptune.server.hosting import Server, listen
from grouptune.server.limits import SERVING
from grouptune.server.sessions import Session
from grouptune.training.context import running
from grouptune.training.inference.generation import Answerer

log = logging.getLogger(__name__)

STOPPING = ApiError("The server is stopping.", status=HTTPStatus.SERVICE_UNAVAILABLE)


@running()
def serve(source: str, overrides: Sequence[str], host: str, port: int, key: str | None, kept_tokens: int) -> None:
    """Answer clients with the model of a run, a checkpoint or a folder, until Ctrl-C or SIGTERM raises Interrupted."""
    require_key(host, key)
    with closing(listen(host, port)) as listener:  # first, so that a port in use is refused before the model loads
        saved = Answerer(source, overrides, writes_prompts=False)
        files, info = Source.of(saved.model.name, {"revision": saved.model.revision}), saved.info
        if files.base() and not saved.may_have_seen_images:  # one trained on text may load without its tower
            info = replace(info, processor=None)
        codec, sampling = codec_for(info, saved.data.chat_template_kwargs, saved.images.grid), saved.sampling
        rules = stop_rules(codec, [*sampling.stop, *files.stop_texts()])
        player = saved.agent or saved.environment
        call_format = player.response_template if player else None
        name = Path(source).resolve().name.removesuffix(".toml")
        model = ChatModel(codec, info.family, partial(answer_text, codec, rules), call_format, name)
        _note_differences(saved, model)
        how = Distribution(
            sampling.eval_temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repetition_penalty
        )
        session = Session(model, how, sampling.max_tokens if "max_tokens" in sampling.model_fields_set else None)
        engine, dispatcher = saved.start_engine(bool(info.processor)), Dispatcher(session, kept_tokens)
        with (
            interrupts.deferred(save=lambda: None),
            engine.sampling() as sampler,
            Server(with_key(dispatcher, key), listener, SERVING) as server,
            ExitStack() as stopping,
        ):
            stopping.callback(dispatcher.close, STOPPING)
            log.info(f"Serving {model.name} at {server.url}. Ctrl-C stops.")
            answer_calls(sampler, dispatcher, rules, sampling.batch_size)


def _note_differences(saved: Answerer, model: ChatModel) -> None:
    """Tell the user what clients must do that `chat` would do for them, and what they cannot ask for."""
    if saved.data.prompt:
        log.info("Messages reach the model as they are sent, so clients must write them as the run's data.prompt does.")
    elif (run := run_of(saved.recipe.output_dir)) and run.has_plain_prompts:
        log.warning("The run trained on plain text, and its clients' messages go through the chat template.")
    try:
        _ = model.call_reader
    except InputError as error:
        log.info(f"Requests with tools will be refused: {error}.")
