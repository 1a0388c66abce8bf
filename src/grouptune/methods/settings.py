"""The registry of training methods. To add one, name its folder here; its settings.py declares the rest."""

from importlib import import_module

from grouptune.methods.spec import MethodSpec as MethodSpec

FOLDERS = ("grpo", "sft", "rloo", "preference", "distillation")

METHODS: list[MethodSpec] = [
    spec for folder in FOLDERS for spec in import_module(f"grouptune.methods.{folder}.settings").METHODS
]
