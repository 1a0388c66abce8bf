"""`grouptune serve-model`, as a user starts and stops it."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest
from command_line import refusal, run

import grouptune

HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def started(*arguments, **variables):
    command = [sys.executable, "-m", "grouptune", "serve-model", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as server:
        try:
            yield server, next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
        finally:
            server.kill()


@pytest.mark.slow
def test_a_run_is_served_with_its_overrides_behind_a_key_until_ctrl_c(project):
    run("train", project)
    folder, overrides = project.with_name("run"), ["data.prompt={text}", "sampling.max_tokens=5"]
    [expected] = grouptune.generate(folder, ["Hello"], *overrides)
    with started(folder, *overrides, GROUPTUNE_API_KEY="secret") as (server, url):
        client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
        reply = client.chat.completions.create(model="any", messages=HELLO)
        assert (reply.model, reply.choices[0].message.content) == ("run", expected["prediction"].strip())
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        stream = client.chat.completions.create(model="any", messages=HELLO, stream=True, max_tokens=2000, n=32)
        server.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        assert (server.wait(60), server.stderr.read()) == (130, "")


def test_an_unsafe_or_unusable_address_is_refused_before_the_model_is_read():
    os.environ.pop("GROUPTUNE_API_KEY", None)
    for host in ("0.0.0.0", "::", ""):
        assert "GROUPTUNE_API_KEY" in refusal("serve-model", "missing", "--host", host)
    assert "ASCII" in refusal("serve-model", "missing", "--api-key", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("serve-model", "missing", "--port", taken.getsockname()[1])


def test_serve_points_to_serve_model_if_there_is_no_environment(project, model_folder):
    for source in (project, model_folder):
        assert f"grouptune serve-model {source}" in refusal("serve", source)
