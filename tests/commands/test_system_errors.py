"""What the operating system refuses reaches the user with its true cause. Root may write anywhere, so a folder is
made unusable by putting a file in its way."""

import errno
import logging
import os
import platform
import shutil
import subprocess
import sys

import datasets
import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

import grouptune
from grouptune.commands import app
from grouptune.core.errors import InputError
from tests.export.test_hub import hub  # noqa: F401


@pytest.fixture
def blocked(tmp_path):
    (tmp_path / "blocked").touch()
    return tmp_path / "blocked" / "cache"


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_an_unusable_data_cache_is_not_blamed_on_the_file(project, blocked, monkeypatch, name):
    rows = datasets.Dataset.from_list([{"text": "a", "label": "x"}])
    {"jsonl": rows.to_json, "csv": rows.to_csv, "parquet": rows.to_parquet}[name[5:]](project.with_name(name))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", blocked)
    with pytest.raises(InputError, match=f"the cache {blocked} cannot be used: Not a directory. Set HF_DATASETS_CACHE"):
        grouptune.train(project, f"data.train={name}")


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS, errno.ENOSPC, errno.ENOTDIR], ids=errno.errorcode.get)
def test_an_unusable_hub_cache_is_not_blamed_on_the_model(project, hub, monkeypatch, number):  # noqa: F811
    make = os.mkdir

    def refusing(path, *rest):
        if str(path).startswith(constants.HF_HUB_CACHE):
            raise OSError(number, os.strerror(number), str(path))
        make(path, *rest)

    monkeypatch.setattr(os, "mkdir", refusing)
    with pytest.raises(InputError, match=f"the cache .*cache cannot be used: {os.strerror(number)}. Set HF_HUB_CACHE"):
        grouptune.train(project, "model.name=me/base")


def test_an_unreadable_generation_config_is_not_taken_for_a_missing_one(project, model_folder):
    folder = shutil.copytree(model_folder, project.with_name("model"))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2,')
    with pytest.raises(InputError, match=r"generation_config\.json"):
        grouptune.train(project, "model.name=model")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "grpo.toml", f"model.name=./{'m' * 300}"], "File name too long"),
        (["train", "grpo.toml", f"rewards.0.use={'r' * 300}.py:f"], "File name too long"),
        (["train", "grpo.toml", "data.train=loop.csv"], "Too many levels of symbolic links"),
        (["train", "grpo.toml", "data.train=pipe.csv"], "a pipe or a device"),
        (["export", "r" * 300, "out"], "File name too long"),
        (["doctor", "r" * 300], "File name too long"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_command_names_the_systems_reason(project, monkeypatch, arguments, cause):
    monkeypatch.chdir(project.parent)
    os.symlink("loop.csv", "loop.csv")
    os.mkfifo("pipe.csv")
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


def test_a_writers_error_that_is_only_text_is_explained(project, monkeypatch):
    def refusing(*_, **__):
        from safetensors.torch import save_file

        save_file({}, project / "weights.safetensors")

    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", refusing)
    result = CliRunner().invoke(app, ["train", str(project.with_stem("sft"))], catch_exceptions=False)
    assert result.stderr.splitlines()[-1].startswith("error: ")
    assert "Not a directory" in result.stderr


def test_bitsandbytes_other_warnings_still_show(caplog):
    import grouptune.models.lora.adapters  # noqa: F401

    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.warning("Failed to load CPU gemm_4bit_forward from kernels-community: %s.", "offline")
    logger.warning("Something else")
    assert caplog.messages == ["Something else"]


ON_BF16_CPU = """
import ctypes, sys

find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: (lambda: True) if name == "has_avx512bf16_cpu" else find(self, name)
import kernels
kernels.get_kernel = lambda *_, **__: sys.exit("a kernel was fetched")
from grouptune.commands import app

app(standalone_mode=False)
assert hasattr(sys.modules["bitsandbytes.backends.cpu.ops"], "gemm_4bit_forward_kernel")  # it has been looked for
"""


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="only that build has the kernel")
def test_a_lora_run_says_nothing_of_four_bit_kernels(project):
    """bitsandbytes looks for the kernel only on a processor with AVX512-BF16, so it is told that this is one."""
    command = [sys.executable, "-c", ON_BF16_CPU, "train", project.with_stem("sft"), "adapter.rank=2"]
    shown = subprocess.run(command, capture_output=True, text=True)
    assert (shown.returncode, "4bit" in shown.stderr) == (0, False), shown.stderr
