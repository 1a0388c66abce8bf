"""Lets the processes of a run exchange values and fail together. Each such worker has a number, its rank."""

import atexit
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from grouptune.backends.choice import choose_device
from grouptune.core.errors import InputError, Outage, RowError, TrainingError, first_line
from grouptune.core.interrupts import Interrupted
from grouptune.engine.parallel.launchers import adopt_mpi_ranks, launched_world_size, load_weights_on_every_worker

T = TypeVar("T")

LONGEST_WAIT = timedelta(days=1)  # only a slow worker is waited for: failures and deaths are noticed sooner
BUCKET_BYTES = 2**26
POLL_SECONDS, GRACE_SECONDS = 1.0, 20.0


@dataclass(frozen=True)
class Workers:
    """Exchanges values between the workers of a run. Each must make the same calls in the same order.

    With a single worker the calls cost nothing, so no other code needs to ask how many there are.
    """

    rank: int = 0
    count: int = 1
    # Waiting on a gloo group keeps no GPU busy. The reference is weak, so that the group can be freed at exit.
    _gloo_group: Callable[[], Any] = lambda: None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks. The values of the others are pickled copies."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._gloo_group())
        return [*values[: self.rank], value, *values[self.rank + 1 :]]

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all results. If it raises on one rank, all ranks raise.

        `work` must not wait for other ranks.
        """
        try:
            result = work()
        except (Exception, Interrupted) as error:
            self.gather((None, _error_for_other_ranks(error, self.rank)))
            raise
        outcomes: list[tuple[T, BaseException | None]] = self.gather((result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [value for value, _ in outcomes]

    def require_same(self, value: object, what: str, remedy: str) -> None:
        """Raise InputError on every rank unless all have an equal `value`. The message calls the values `what`."""
        first, *others = self.gather(value)
        for rank, own in enumerate(others, 1):
            if own != first:
                raise InputError(f"workers 0 and {rank} have different {what}; {remedy}")

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only, and return its result on every rank."""
        result: Any = self.run_on_all(lambda: work() if self.is_first else None)[0]
        return result

    @contextmanager
    def enter_on_rank_zero(self, context: Callable[[], Any]) -> Iterator[Any]:
        """Enter `context()` on rank 0 only, and exit it once every rank has reached the end of the block."""
        with ExitStack() as stack:
            yield self.on_rank_zero(lambda: stack.enter_context(context()))
            self.gather(None)
            self.on_rank_zero(stack.close)

    def assign_ranks(self, costs: Sequence[int]) -> list[int]:
        """Assign pieces of work to ranks so that their costs are about evenly shared, and return each piece's rank."""
        loads, owners = [0] * self.count, [0] * len(costs)
        for piece in sorted(range(len(costs)), key=lambda piece: -costs[piece]):
            owners[piece] = loads.index(min(loads))
            loads[owners[piece]] += costs[piece]
        return owners

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum each tensor over all ranks, in place."""
        self._in_buckets(tensors, dist.all_reduce)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the values that rank 0 has in these tensors, which must be on the run's device."""
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))

    def broadcast_from_cpu(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values that rank 0 has in these tensors, which may be on the CPU and of mixed dtypes."""
        for tensor in tensors if self.count > 1 else ():
            values = tensor.detach().contiguous() if self.is_first else tensor.new_empty(tensor.shape)
            dist.broadcast(values.view(-1).view(torch.uint8), 0, self._gloo_group())
            if not self.is_first and not torch.equal(tensor, values):  # or a memory-mapped tensor would be copied
                tensor.data = values

    @torch.no_grad()
    def _in_buckets(self, tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
        """Run a collective in place on tensors joined into large buckets, since each call has a fixed latency."""
        bucket: list[Tensor] = []
        size = 0
        for place, tensor in enumerate(tensors if self.count > 1 else (), 1):
            bucket.append(tensor)
            if (size := size + tensor.nbytes) >= BUCKET_BYTES or place == len(tensors):
                collective(flat := torch.cat([member.flatten() for member in bucket]))
                for member, values in zip(bucket, flat.split([member.numel() for member in bucket]), strict=True):
                    member.copy_(values.view_as(member))
                bucket, size = [], 0


ALONE = Workers()


def launched_workers(device_name: str = "auto") -> Workers:
    """Connect to the workers that torchrun or accelerate started, and return them. Without any, return ALONE."""
    if not dist.is_available() or (not dist.is_initialized() and launched_world_size() == 1):
        return ALONE
    load_weights_on_every_worker()
    if not dist.is_initialized():
        adopt_mpi_ranks()
        device = choose_device(device_name)
        options = {"backend": "nccl", "device_id": device} if device.type == "cuda" else {"backend": "gloo"}
        dist.init_process_group(timeout=LONGEST_WAIT, **options)
    return _joined_workers()


@cache
def _joined_workers() -> Workers:
    group = weakref.ref(dist.new_group(backend="gloo", timeout=LONGEST_WAIT))
    atexit.register(_destroy_group, group)
    return Workers(dist.get_rank(), dist.get_world_size(), group)


def _destroy_group(group: Callable[[], Any]) -> None:
    """End gloo's threads before Python shuts down, since one that freed a tensor later would abort the process."""
    if dist.is_initialized() and group() is not None:
        dist.destroy_process_group(group())


@contextmanager
def propagating_failures(workers: Workers) -> Iterator[None]:
    """Make all ranks exit when one fails in this block. Its error reaches them through the launcher's store."""
    if workers.count == 1:
        yield
        return
    store, key = dist.distributed_c10d._get_default_store(), workers.on_rank_zero(lambda: f"failure-{uuid.uuid4()}")
    has_ended = threading.Event()

    def failure() -> str | None:
        with suppress(dist.DistError):  # the failed worker may have hosted the store
            return store.get(key).decode() if store.check([key]) else None
        return None

    def watch() -> None:
        """Exit the process after another rank fails. NCCL would wait for the dead rank until its timeout."""
        while not has_ended.wait(POLL_SECONDS):
            if (message := failure()) and not has_ended.wait(GRACE_SECONDS):
                print(f"error: {message}", file=sys.stderr, flush=True)
                os._exit(1)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError | TrainingError) and (message := failure()):
            raise TrainingError(message) from error  # this rank's own error is only the lost connection
        if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
            raise TrainingError("Another worker has died. The run can resume from its last checkpoint.") from error
        with suppress(dist.DistError):
            store.compare_set(key, "", str(_error_for_other_ranks(error, workers.rank)))
        raise
    finally:
        has_ended.set()
        watcher.join(GRACE_SECONDS)  # it must not be in the store's code when Python shuts down


def _error_for_other_ranks(error: BaseException, rank: int) -> BaseException:
    """Return an error that can be sent to the other ranks, and that says which worker failed."""
    if isinstance(error, Interrupted):
        return error
    if type(error) in (InputError, RowError, TrainingError, Outage):
        return type(error)(f"worker {rank}: {error}")
    return TrainingError(f"worker {rank}: {type(error).__name__}: {first_line(error)}")
