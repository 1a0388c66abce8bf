"""Takes a model's weights from its mapped files to the device one at a time, and rounds them to 8 bits if asked."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grouptune.backends.reference.int8 import SIDE, Int8Weight
from grouptune.core.errors import InputError
from grouptune.models.loading.mapped_files import MappedFiles
from grouptune.models.weights import stays_fp32


def place(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Copy a model's weights to the device, without ever holding both the files and the copies."""
    files = MappedFiles()
    for parameter in model.parameters():
        # Weights mapped from a file lie at any alignment, which changes the rounding of matrix products.
        storage = (mapped := parameter.data).untyped_storage()
        is_own = storage.resizable() and storage.nbytes() == mapped.nbytes  # as after a cast while loading
        parameter.data = mapped.to(device, copy=not is_own)
        files.release(mapped)
    return model.to(device)


def place_in_int8(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, whole_layers: Collection[str]
) -> PreTrainedModel:
    """Copy a model to the device with its linear layers' weights frozen in 8 bits, and its other weights in `dtype`.

    `whole_layers` are an adapter's `modules_to_save`, which are trained and so cannot be rounded.
    """
    files, layers = MappedFiles(), _roundable_layers(model, dtype, whole_layers)
    if not layers:
        raise InputError(
            f'model.quantization = "int8" needs nn.Linear layers of {SIDE} x {SIDE} or more, and finds none'
        )
    rounded: dict[Tensor, nn.Parameter] = {}  # layers may share a weight
    for layer in layers:
        if (mapped := layer.weight) not in rounded:
            rounded[mapped] = nn.Parameter(Int8Weight.of(mapped.data.to(device), dtype), requires_grad=False)
            files.release(mapped)
        layer.weight = rounded[mapped]
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, Int8Weight) and parameter.is_floating_point():
            own_dtype = torch.float32 if stays_fp32(model, name, dtype) else dtype
            mapped, parameter.data = parameter.data, parameter.data.to(device, own_dtype, copy=True)
            files.release(mapped)
    model.config.dtype = dtype
    return model.to(device)


def dequantise_int8(model: PreTrainedModel) -> None:
    """Replace each 8-bit weight of a model by an ordinary one with the same values."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and isinstance(layer.weight, Int8Weight):
            layer.weight = nn.Parameter(layer.weight.dequantised())


def _roundable_layers(model: PreTrainedModel, dtype: torch.dtype, whole_layers: Collection[str]) -> list[nn.Linear]:
    """Return the linear layers to hold in 8 bits. The head and narrow layers, such as routers, are sensitive."""
    modules = dict(model.named_modules())
    kept = {part for name, module in modules.items() if name.endswith(tuple(whole_layers)) for part in module.modules()}
    kept.add(model.get_output_embeddings())
    return [
        layer
        for name, layer in modules.items()
        if type(layer) is nn.Linear and layer not in kept
        if min(layer.weight.shape) >= SIDE and not stays_fp32(model, name, dtype)
    ]
