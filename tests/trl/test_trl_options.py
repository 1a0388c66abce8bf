"""No option of the installed TRL is ignored in silence."""

import dataclasses
import inspect
import os
import re
from pathlib import Path

import pytest
import transformers
import trl
import trl.rewards

import grouptune.trl
import grouptune.trl.rewards
from grouptune import InputError
from grouptune.backends.choice import choose_device
from grouptune.trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from grouptune.trl.configs import options as fates
from grouptune.trl.configs.fsdp import Fsdp
from grouptune.trl.configs.options import REFUSED
from grouptune.trl.configs.translate import OBJECTIVE_KEYS

MANUAL = (Path(__file__).parents[2] / "docs" / "reference/trl-options.md").read_text(encoding="utf-8")
KINDS = "(GRPO|SFT|DPO|KTO|Reward|RLOO|Distillation)(Config|Trainer)"


def defaults(thing):
    if dataclasses.is_dataclass(thing):
        return {field.name: field.default for field in dataclasses.fields(thing) if field.init}
    return {name: parameter.default for name, parameter in inspect.signature(thing).parameters.items()}


CLASSES = {name: getattr(grouptune.trl, name) for name in grouptune.trl.__all__ if re.fullmatch(KINDS, name)}
NOTICED = {option for name, kind in CLASSES.items() if "Config" in name for option in fates.ignored_options(kind)}
HONOURED = {option for kind in CLASSES.values() for option in defaults(kind)} - NOTICED - REFUSED.keys()


def test_each_option_of_transformers_has_one_fate():
    listed = [*fates.HONOURED, *fates.IGNORED, *REFUSED]
    assert [option for option in defaults(transformers.TrainingArguments) if listed.count(option) != 1] == []


def test_an_option_that_a_newer_transformers_adds_is_refused(monkeypatch):
    monkeypatch.setattr(fates, "HONOURED", fates.HONOURED - {"weight_decay"})
    with pytest.raises(InputError, match=r"weight_decay=0\.1 is not supported: it is newer"):
        SFTConfig("nowhere", weight_decay=0.1)


@pytest.mark.parametrize("name", CLASSES)
def test_every_option_exists_with_trls_default(name):
    ours, theirs = (defaults(getattr(module, name)) for module in (grouptune.trl, trl))
    assert {option: ours.get(option, "missing") for option in theirs} == theirs
    if name.endswith("Trainer"):
        assert list(ours)[: len(theirs)] == list(theirs)


def test_every_ready_made_reward_exists():
    for name in trl.rewards.__all__:
        ours, theirs = getattr(grouptune.trl.rewards, name), getattr(trl.rewards, name)
        if not inspect.ismodule(theirs):
            assert defaults(theirs).items() <= defaults(ours).items()
            assert f"`{name}`" in MANUAL


def test_the_manual_gives_each_options_fate():
    sections = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", MANUAL, re.MULTILINE | re.DOTALL))
    known = HONOURED | NOTICED | REFUSED.keys()
    for title, fate in (("Honoured", HONOURED), ("Accepted with a notice", NOTICED), ("Refused", REFUSED.keys())):
        first_cells = " ".join(re.findall(r"^\|(.*?)\|", sections[title], re.MULTILINE))
        assert set(re.findall(r"`(\w+)`", first_cells)) & known == set(fate)


def test_every_honoured_option_is_read():
    """By our code, or by the parts of transformers that we hand the config to."""
    ours = [path for path in Path(grouptune.trl.__file__).parent.rglob("*.py") if path.name != "options.py"]
    readers = [transformers.trainer_callback, transformers.integrations.integration_utils]
    code = "".join([*(path.read_text() for path in ours), *map(inspect.getsource, readers)])
    arguments = {
        key for name in grouptune.trl.__all__ if "Trainer" in name for key in defaults(getattr(grouptune.trl, name))
    }
    unread = [name for name in HONOURED - arguments if not re.search(rf'(args|self|config)\.{name}\b|"{name}"', code)]
    always_so, for_scripts = {"disable_dropout", "enable_jit_checkpoint"}, {"do_train", "do_eval", "do_predict"}
    assert set(unread) - OBJECTIVE_KEYS - always_so - for_scripts <= {
        "activation_checkpointing",
        "optim_args",
        "tf32",
    }  # TrainingArguments acts


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_refused_option_is_named(name):
    owner = next(kind for kind in (GRPOConfig, SFTConfig, GRPOTrainer, SFTTrainer) if name in defaults(kind))
    with pytest.raises(InputError, match=f"^{name}=.* is not supported"):
        owner("nowhere", **{name: 0.5})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim": "lomo"}, "optim='lomo' is not supported"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"generation_kwargs": {"temperature": 0.5}}, "temperature"),
        ({"gradient_accumulation_steps": 3, "steps_per_generation": 2}, "steps_per_generation=2"),
        ({"num_generations": 3}, "must divide the 8 answers"),
        ({"reward_weights": [1, 2]}, "2 reward_weights"),
        ({"loss_type": "ppo"}, "'ppo'"),
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"load_best_model_at_end": True, "eval_strategy": "steps"}, "set metric_for_best_model='reward'"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
    ],
)
def test_an_unsupported_value_is_refused_before_the_model_loads(options, message):
    with pytest.raises(InputError, match=message):
        GRPOTrainer("no/model", lambda **_: [], GRPOConfig("nowhere", **options))


@pytest.mark.parametrize(
    "options", [{"loss_type": "hinge"}, {"truncation_mode": "middle"}, {"packing_strategy": "tight"}], ids=str
)
def test_an_unsupported_sft_value_is_refused(options):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        SFTTrainer("no/model", SFTConfig("nowhere", packing=True, **options))


def test_speed_options_get_one_notice_and_defaults_none(caplog):
    GRPOConfig("nowhere", use_cpu=True, router_aux_loss_coef=0, use_vllm=False)
    assert not caplog.records
    GRPOConfig("nowhere", use_vllm=True, vllm_device="auto", dataloader_num_workers=2)
    [notice] = caplog.records
    assert "dataloader_num_workers, use_vllm, vllm_device" in notice.message


def test_older_names_keep_their_meaning():
    config = SFTConfig("nowhere", max_seq_length=77, evaluation_strategy="epoch", warmup_ratio=0.03, no_cuda=True)
    assert (config.max_length, config.eval_strategy, config.use_cpu) == (77, "epoch", True)
    assert config.get_warmup_steps(1000) == 30


def test_an_override_that_would_never_run_is_refused():
    with pytest.raises(InputError, match="overrides compute_loss"):
        type("Mine", (SFTTrainer,), {"compute_loss": lambda self: 0})


@pytest.fixture
def launch_with(monkeypatch):
    """Sets the variables of `accelerate launch`, in an environment that transformers may write to as well."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ.update


@pytest.mark.parametrize(
    ("options", "variables", "shards", "idle"),
    [
        ({"fsdp": True}, {}, True, None),
        ({"fsdp": "shard_grad_op offload"}, {}, True, "cpu_offload=true, reshard_after_forward=false:"),
        ({"fsdp": "no_shard", "fsdp_config": {"fsdp_version": 1}}, {}, False, None),
        ({"fsdp_config": {"version": 2}}, {}, False, "no use for fsdp_config"),
        ({}, {"ACCELERATE_USE_FSDP": "true", "FSDP_SHARDING_STRATEGY": "NO_SHARD"}, False, None),
        ({}, {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}, True, "cpu_ram_efficient"),
    ],
)
def test_fsdp_options_decide_the_sharding_and_idle_ones_get_a_notice(
    launch_with, caplog, options, variables, shards, idle
):
    launch_with(variables)
    fsdp = Fsdp.of(SFTConfig("nowhere", use_cpu=True, **options))
    fsdp.announce(workers=2)
    notices = [record.message for record in caplog.records if record.name.startswith("grouptune")]
    assert fsdp.shards == shards
    assert [idle in notice for notice in notices] == [True] * bool(idle)
    assert os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "false") == "false"


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"fsdp": True, "fsdp_config": {"xla": True}}, {}, "XLA"),
        ({"fsdp": True, "fsdp_config": {"cpu_ofload": True}}, {}, "Did you mean 'cpu_offload'"),
        ({}, {"ACCELERATE_USE_DEEPSPEED": "true"}, "accelerate's deepspeed"),
        ({}, {"PARALLELISM_CONFIG_TP_SIZE": "2"}, "tp_size"),
        ({}, {"ACCELERATE_MIXED_PRECISION": "fp8"}, "fp8"),
    ],
)
def test_an_unsupported_way_to_launch_is_refused_before_the_model_loads(launch_with, options, variables, message):
    launch_with(variables)
    with pytest.raises(InputError, match=message):
        SFTTrainer("no/model", SFTConfig("nowhere", **options))


def test_accelerates_precision_and_device_apply_unless_the_script_has_chosen(launch_with, monkeypatch):
    launch_with({"ACCELERATE_MIXED_PRECISION": "fp16", "ACCELERATE_USE_CPU": "True"})
    silent, explicit = SFTConfig("nowhere"), SFTConfig("nowhere", bf16=False)
    assert (silent.fp16, explicit.fp16, silent.use_cpu) == (True, False, True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert choose_device().type == "cpu"  # for a recipe too


def test_fsdp_in_one_process_trains_a_whole_model_and_says_so(launch_with, model_folder, tmp_path, caplog):
    config = SFTConfig(str(tmp_path), fsdp=True, max_steps=1)
    assert SFTTrainer(model_folder, config, train_dataset=[{"text": "abc"}]).train().global_step == 1
    assert "FSDP needs several workers" in caplog.text
