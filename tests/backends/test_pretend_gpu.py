"""The pretend GPU refuses what a GPU does, and counts what it should. Other tests rest on that."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from pretend_gpu import PretendGpu


def ones(*shape, **options):
    return torch.ones(shape or (4,), device="cuda", **options)


def read_too_early():
    torch.empty(4, pin_memory=True).copy_(ones(), non_blocking=True).tolist()


class HostInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values * 2)
    backward = staticmethod(lambda ctx, upstream: upstream * torch.ones(4))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones() + torch.ones(4),
        lambda: torch.cat([ones(), torch.tensor([1.0])]),
        lambda: ones().index_select(0, torch.arange(2)),
        lambda: torch.ones(4)[ones(dtype=torch.long)],
        lambda: torch.zeros(()).add_(ones().sum()),
        lambda: torch.nn.Linear(4, 4)(ones()),
        lambda: torch.nn.Linear(4, 4).to("cuda")(ones().cpu()),
        lambda: ones().numpy(),
        lambda: ones() + ones().to("cuda:1"),
        lambda: HostInBackward.apply(ones(requires_grad=True)).sum().backward(),
        lambda: ThreadPoolExecutor(1).submit(lambda: ones() + torch.ones(4)).result(),
        read_too_early,
    ],
)
def test_a_mistake_fails_even_if_its_error_is_swallowed(mistake):
    with pytest.raises(AssertionError, match=r"(?s)would have raised.*test_pretend_gpu.py"):  # noqa: SIM117
        with PretendGpu(devices=2), suppress(RuntimeError, TypeError):
            mistake()


def test_what_a_gpu_allows_is_allowed():
    with PretendGpu():
        host = torch.ones(4, requires_grad=True)
        values = (host.to("cuda") * torch.tensor(2.0))[torch.tensor([0, 1])][1:]
        values.sum().backward()
        assert (values.device, host.grad.device) == (torch.device("cuda", 0), torch.device("cpu"))
        assert host.grad.numpy().tolist() == [0, 2, 0, 0]
        assert torch.ones(4).type_as(values).is_cuda
        assert torch.zeros_like(values, device="cpu").is_cpu
    assert not torch.cuda.is_available()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda: ones().sum() * 2, 0),
        (lambda: torch.ones(4, pin_memory=True).to("cuda", non_blocking=True), 0),
        (lambda: torch.ones(4).to("cuda"), 1),
        (lambda: torch.tensor([1], device="cuda"), 1),
        (lambda: ones().sum().item(), 1),
        (lambda: bool(ones().sum()), 1),
        (lambda: ones().tolist(), 1),
        (lambda: ones().cpu().tolist(), 1),
        (lambda: ones()[ones() > 0], 1),
        (lambda: ones().nonzero(), 1),
    ],
)
def test_waits_are_counted(mode, work, waits):
    with PretendGpu() as gpu, mode():
        work()
    assert gpu.waits.total() == waits


def test_memory_is_counted_freed_and_limited():
    with PretendGpu(capacity=3 * 4096) as gpu:
        first = ones(1024)
        view = (first + 1)[:8]
        assert torch.cuda.mem_get_info() == (4096, 3 * 4096)
        with pytest.raises(torch.OutOfMemoryError):
            ones(1025)
        del view
        assert (gpu.allocated, gpu.peak) == (4096, 2 * 4096)
