"""Holds a frozen weight in 8 bits, in one form that serves both the forward and the backward product.

The weight's rows and columns are scaled to the same size, each 64 columns are rotated by a Hadamard matrix, and each
tile of 64 x 64 is rounded with a scale of its own. A product scales and rotates the activations to match. That spreads
a few huge ones over their neighbours, so a kernel can round them to 8 bits too (QuaRot: Ashkboos et al., 2024).
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

SIDE = 64  # of a tile, as in int8.c
LARGEST = 127
CHUNK_VALUES = 2**19  # are rounded at a time, so that their fp32 copies stay in the processor's cache


class Int8Parts(NamedTuple):
    """The tensors that make up an 8-bit weight. Its sides are padded with zeros to whole tiles."""

    tiles: Tensor  # [rows / SIDE, columns / SIDE, SIDE, SIDE]
    tile_scales: Tensor  # [rows / SIDE, columns / SIDE], in fp32 like the others
    row_scales: Tensor
    column_scales: Tensor
    rotation: Tensor  # [SIDE, SIDE]. It is the same for all weights, and is its own inverse


class Int8Weight(Tensor):
    """Stands in for a linear layer's floating-point weight, so that the layer and its adapters need no other code.

    `F.linear` multiplies by it without keeping a wider copy. Any other operation gets the dequantised values.
    """

    def __new__(cls, parts: Int8Parts, shape: Sequence[int], dtype: torch.dtype) -> "Int8Weight":
        weight: Int8Weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts.tiles.device)
        vars(weight).update(parts._asdict())
        return weight

    @property
    def parts(self) -> Int8Parts:
        return Int8Parts(*(vars(self)[name] for name in Int8Parts._fields))

    @classmethod
    def of(cls, values: Tensor, dtype: torch.dtype) -> "Int8Weight":
        """Round a matrix to 8 bits. The result has the given `dtype` for the code that uses it."""
        rows, columns = (-(-size // SIDE) for size in values.shape)
        tiles = values.new_empty((rows, columns, SIDE, SIDE), dtype=torch.int8)
        tile_scales = values.new_empty((rows, columns), dtype=torch.float32)
        count = max(1, CHUNK_VALUES // (columns * SIDE * SIDE)) if values.is_cpu else rows
        chunks = values.detach().split(count * SIDE)

        row_sizes = [torch.linalg.vector_norm(chunk.float(), dim=1, keepdim=True) for chunk in chunks]
        squares = (_divided(chunk, sizes).square_().sum(0) for chunk, sizes in zip(chunks, row_sizes, strict=True))
        # The scales are near 1, so that a product's intermediate values fit in fp16.
        column_scales, row_scales = (
            _divided(sizes, sizes.mean()) for sizes in (reduce(torch.add, squares).sqrt(), torch.cat(row_sizes))
        )
        rotation = _hadamard().to(values.device)
        pieces = zip(chunks, row_scales.split(count * SIDE), tiles.split(count), tile_scales.split(count), strict=True)
        for chunk, own_rows, own_tiles, own_scales in pieces:
            even = _padded(_divided(chunk, own_rows).div_(_nonzero(column_scales)))
            rotated = _rotated(even, rotation).view(-1, SIDE, columns, SIDE).transpose(1, 2)
            own_scales.copy_(rotated.abs().amax((2, 3)) / LARGEST)
            own_tiles.copy_(rotated.div_(_nonzero(own_scales)[..., None, None]).round_())
        parts = Int8Parts(tiles, tile_scales, _padded(row_scales[:, 0]), _padded(column_scales), rotation)
        return cls(parts, values.shape, dtype)

    def dequantised(self) -> Tensor:
        """Return the values that the 8 bits stand for, as an ordinary tensor."""
        values = _rotated(self._matrix(torch.float32), self.parts.rotation).mul_(self.parts.column_scales)
        return values.mul_(self.parts.row_scales[:, None])[: self.shape[0], : self.shape[1]].to(self.dtype).contiguous()

    def product(self, inputs: Tensor) -> Tensor:
        """Return inputs x weight^T, computed in the inputs' dtype."""
        scaled = (_padded(inputs, 1) * self.parts.column_scales).to(inputs.dtype)
        outputs = _rotated(scaled, self.parts.rotation) @ self._matrix(inputs.dtype).T
        return outputs.mul_(self.parts.row_scales)[..., : self.shape[0]].contiguous()

    def transposed_product(self, upstream: Tensor) -> Tensor:
        """Return upstream x weight, which is the gradient of the inputs of `product`."""
        scaled = (_padded(upstream, 1) * self.parts.row_scales).to(upstream.dtype)
        gradient = _rotated(scaled @ self._matrix(upstream.dtype), self.parts.rotation)
        return gradient.mul_(self.parts.column_scales)[..., : self.shape[1]].contiguous()

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        """Return the scaled tiles as one matrix."""
        tiles = self.parts.tiles.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format)
        by_column = self.parts.tile_scales.to(dtype).repeat_interleave(SIDE, dim=1)
        return tiles.flatten(2).mul_(by_column[:, None]).flatten(0, 1)

    # With these two methods, `Module.to` replaces the whole weight, and so moves its parts.
    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return list(Int8Parts._fields), self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: Mapping[str, Tensor], dtype: torch.dtype, shape: torch.Size, _: object) -> Tensor:
        return Int8Weight(Int8Parts(**parts), shape, dtype)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear and len(args) == 3 and isinstance(args[1], cls):
                outputs = _Product.apply(args[0], args[1])
                return outputs if args[2] is None else outputs + args[2]
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        own, name, kwargs = args[0], func.overloadpacket.__name__, kwargs or {}
        if name in ("detach", "clone", "_to_copy"):  # the parts never change, so copies share them
            parts = Int8Parts(*(part.to(kwargs.get("device") or part.device) for part in own.parts))
            return cls(parts, own.shape, kwargs.get("dtype") or own.dtype)
        if func._schema.is_mutable and isinstance(own, cls):
            raise RuntimeError("a weight that is held in 8 bits cannot be changed")
        args, kwargs = tree_map_only(cls, cls.dequantised, (args, kwargs))
        return func(*args, **kwargs)


class _Product(torch.autograd.Function):
    """Gives autograd the product with an 8-bit weight. By itself, it would save the weight's wider copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Int8Weight) -> Tensor:
        ctx.weight = weight
        return weight.product(inputs).detach()  # autograd would not let the model change a view in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.weight.transposed_product(upstream), None


def _padded(values: Tensor, axes: int | None = None) -> Tensor:
    """Pad the last `axes` axes, or all, with zeros to whole tiles."""
    padding = [size for side in reversed(values.shape[-(axes or values.ndim) :]) for size in (0, -side % SIDE)]
    return F.pad(values, padding) if any(padding) else values


def _nonzero(divisors: Tensor) -> Tensor:
    return divisors.where(divisors != 0, 1)


def _divided(values: Tensor, divisors: Tensor) -> Tensor:
    return values.float() / _nonzero(divisors)


def _rotated(values: Tensor, rotation: Tensor) -> Tensor:
    """Rotate each SIDE values along the last axis."""
    return (values.reshape(-1, SIDE) @ rotation.to(values.dtype)).view(values.shape)


def _hadamard() -> Tensor:
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32)
    return reduce(torch.kron, [pair] * (SIDE.bit_length() - 1)) / SIDE**0.5
