"""A second model that only scores: a teacher, or a reference. Each worker holds it whole."""

from functools import partial

from grouptune.backends.choice import choose_backend, choose_device
from grouptune.backends.protocol import FastPath
from grouptune.engine.sampling.generate import Batching
from grouptune.engine.scoring.scorers import Scorer
from grouptune.engine.startup.assembly import Path, padded_path, tree_path, vision_for
from grouptune.engine.startup.probe import probe
from grouptune.engine.startup.verification import verified_backend
from grouptune.engine.startup.vocabularies import second_model
from grouptune.models.head import Head
from grouptune.models.loading.pretrained import load_model
from grouptune.models.lora.adapters import is_quantised, unwrap_model
from grouptune.models.policy import Policy
from grouptune.models.vision.families import takes_images
from grouptune.models.weights import MasterWeights
from grouptune.runs.folder import model_source
from grouptune.training.job import Job


def frozen_scorer(job: Job) -> Scorer | None:
    """Load the recipe's second model, if it has one. It is probed and verified as the policy is."""
    if (model := second_model(job.recipe)[1]) is None:
        return None
    settings = job.recipe.model
    backend = choose_backend(choose_device(settings.device), settings.dtype)
    if isinstance(model, str):
        if model != settings.name:  # these describe the policy's own files
            settings = settings.model_copy(update={"quantization": None, "revision": None})
        model = load_model(
            model_source(model), settings, backend.device, dtype=backend.dtype, revision=settings.revision
        )
    network = unwrap_model(model).requires_grad_(False)
    if not is_quantised(network):
        network.to(backend.device)
    plain = backend.with_fast_paths(())
    vision = vision_for(job, network, plain, 0) if takes_images(network.config) else None
    policy, shares = probe(Policy(network, plain, Head.of(network, job.method.vocabulary), vision))
    path: Path = tree_path if shares else partial(padded_path, Batching.SINGLE)
    MasterWeights(network, backend.dtype)  # which casts it
    backend = backend.with_fast_paths(set(backend.fast_paths) - {FastPath.MERGING})
    backend = verified_backend(backend, lambda each: path(policy.on(each), None), job.workers, samples=False)
    return path(policy.on(backend), None)[0]
