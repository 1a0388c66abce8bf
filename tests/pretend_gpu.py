"""A pretend CUDA device, on which the GPU path runs without a GPU.

All values stay on the CPU, and each storage is tagged with the device that it would be on. What a GPU refuses raises
here too: mixing devices in one operation, `numpy()` of a device's tensor, and an allocation past the capacity.

    with PretendGpu(capacity=2**24) as gpu:
        grouptune.train(recipe)
    print(gpu.peak, gpu.waits.total())

It cannot show speed, a kernel's rounding, fragmentation, or the workspace within one operation.
"""

import sys
import sysconfig
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

HOST = torch.device("cpu")
# Autograd's C++ formulas make tensors on "the device of the gradient", which here is the CPU. Those fit in anywhere.
ANYWHERE = torch.device("meta")
BLOCK = 512  # bytes, to which CUDA's allocator rounds each request
LIBRARIES = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), __file__
MOVES = {"to", "cpu", "cuda", "type_as"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may be on the host
UNCHECKED = {"set_", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as", "is_same_size"}
HOST_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__format__"}


class PretendGpu:
    """While it is entered, torch finds `devices` GPUs of `capacity` bytes in all, in this thread and in new ones.

    With `triton`, a run gets the full CUDA backend, whose kernels are interpreted slowly and whose captured step is
    its fused trace. Without, it gets PyTorch's own kernels. A fault that the code under test swallows, as the start-up
    checks would, is raised again on leaving.
    """

    def __init__(self, capacity=2**33, *, triton=False, bfloat16=True, devices=1):
        self.capacity = capacity  # may be changed at any time
        self.allocated = self.peak = 0  # bytes. Set `peak = allocated` to begin a new measurement
        self.waits = Counter()  # of the host for the device, by the line of the project or test that caused them
        self.faults = []
        self._triton, self._bfloat16, self._devices = triton, bfloat16, devices
        self._thread, self._waits_so_far = _ThreadState(), 0

    def __enter__(self):
        with mock.patch("kernels.get_kernel", side_effect=OSError):  # on some CPUs it would ask the Hub for a kernel
            import_module("bitsandbytes")  # which chooses its library as it is imported
        with ExitStack() as stack:
            for owner, name, fake in self._fakes():
                stack.enter_context(mock.patch.object(owner, name, fake))
            stack.enter_context(self._modes())
            self._exit = stack.pop_all()
        return self

    def __exit__(self, kind, *_):
        self._exit.close()
        assert kind or not self.faults, "\n".join(["A GPU would have raised:", *dict.fromkeys(self.faults)])

    @contextmanager
    def _modes(self):
        with _Calls(self), _Operations(self):
            yield

    @contextmanager
    def _placing(self, default, forced=None):
        """Put results on `forced`, else beside their inputs, and those that have no inputs on `default`."""
        state = self._thread
        before, state.default, state.forced = (state.default, state.forced), default, forced
        try:
            yield
        finally:
            state.default, state.forced = before

    def _device(self, name):
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
        if device.type != "cuda":
            return HOST if device.type == "cpu" else None
        return torch.device("cuda", self._thread.index if device.index is None else device.index)

    def _place(self, tensor, device):
        """Tag a new storage, or account for one that has been resized."""
        if tensor.is_meta or tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        size, old = -(-storage.nbytes() // BLOCK) * BLOCK, getattr(storage, "allocation", None)
        if device == HOST or (old and (old.device, old.size) == (device, size)):
            return
        if device != ANYWHERE and self.allocated + size - (old.size if old else 0) > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes at {_caller()}")
        storage.allocation = old = None
        storage.allocation = _Allocation(self, device, size * (device != ANYWHERE))

    def _wait(self, *_):
        self.waits[_caller()] += 1
        self._waits_so_far += 1

    def _fail(self, message, kind=RuntimeError):
        self.faults.append(f"{message}, at {_caller()}")
        raise kind(self.faults[-1])

    def _copied(self, source, target, non_blocking):
        """Account for a copy between the host and a device. Only one with pinned memory does not block."""
        if device_of(source) == device_of(target) or ANYWHERE in (device_of(source), device_of(target)):
            return
        host = (source if device_of(source) == HOST else target).untyped_storage()
        if not non_blocking or not getattr(host, "pinned", False):
            self._wait()
        elif device_of(target) == HOST:
            host.arrives_after = self._waits_so_far

    def _fakes(self):
        gpu, state = self, self._thread

        def is_available():
            """Libraries remember the answer, so they get the true one."""
            return not sys._getframe(1).f_code.co_filename.startswith(LIBRARIES)

        def start(thread):
            thread.run = gpu._modes()(thread.run)
            own_start(thread)

        def run_backward(*args, **kwargs):
            with _Calls(gpu), gpu._placing(ANYWHERE):
                return own_backward(*args, **kwargs)

        def properties(device=None):
            card = {"major": 8, "minor": 0, "shared_memory_per_block_optin": 163 * 1024, "multi_processor_count": 3}
            card |= {"memory_clock_rate": 1_215_000, "memory_bus_width": 5120}  # an A100's
            return SimpleNamespace(name="Pretend GPU", total_memory=gpu.capacity, **card)

        def nothing(*_, **__):
            pass

        def queue(*_, **__):
            """A stream or an event."""
            others = dict.fromkeys(["record", "wait", "wait_stream", "wait_event"], nothing)
            return SimpleNamespace(synchronize=gpu._wait, **others)

        own_start, own_backward = threading.Thread.start, torch.autograd._engine_run_backward
        cuda = {
            "is_available": is_available,
            "is_initialized": is_available,
            "device_count": lambda: gpu._devices,
            "current_device": lambda: state.index,
            "set_device": lambda device: setattr(state, "index", gpu._device(device).index),
            "get_device_properties": properties,
            "get_device_capability": lambda device=None: (8, 0),
            "is_bf16_supported": lambda **_: gpu._bfloat16,
            "mem_get_info": lambda device=None: (gpu.capacity - gpu.allocated, gpu.capacity),
            "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak", gpu.allocated),
            "synchronize": gpu._wait,
            **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: gpu.allocated),
            **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: gpu.peak),
            **dict.fromkeys(["empty_cache", "get_rng_state", "set_rng_state"], nothing),
            **dict.fromkeys(["stream", "device"], nullcontext),
            **dict.fromkeys(["Stream", "Event", "current_stream"], queue),
        }
        yield from ((torch.cuda, name, fake) for name, fake in cuda.items())
        yield torch.accelerator, "synchronize", self._wait
        yield torch.autograd, "_engine_run_backward", run_backward
        yield threading.Thread, "start", start
        # A checkpoint compares the devices of its tensors, and reads the first ones from within another call.
        yield checkpoint, "_allowed_determinism_checks_to_fns", {"default": lambda tensor: {"shape": tensor.shape}}
        yield from self._triton_fakes() if self._triton else [(import_module(CHOICE), "find_spec", nothing)]

    def _triton_fakes(self):
        from triton.runtime.interpreter import InterpretedFunction

        def launch(kernel, *args, **kwargs):
            if any(device_of(tensor) == HOST for tensor in _tensors(args, kwargs)):
                self._fail(f"the kernel {kernel.fn.__name__} got a pointer to the host's memory", ValueError)
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return own_launch(kernel, *args, **kwargs)

        def capture_graph(step, *_, **__):
            return partial(replay, step, self._device("cuda"))

        def replay(step, device):
            """A trace names the device that its tensors are really on, and a graph can only have the GPU's."""
            with torch._C.DisableTorchFunction(), self._placing(device):
                step()

        import_module("tiny_cuda")  # which speeds up the interpreter
        own_launch, backend = InterpretedFunction.run, import_module("grouptune.backends.cuda.backend")
        yield InterpretedFunction, "run", launch
        yield backend, "capture_graph", capture_graph
        yield backend.CudaKernels, "timed_paths", ()  # an interpreted kernel loses every race


CHOICE = "grouptune.backends.choice"


def device_of(tensor):
    """Return the device that the tensor pretends to be on."""
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_batchedtensor(tensor):  # within `vmap`
            tensor = torch._C._functorch.get_unwrapped(tensor)
        if tensor.is_meta or tensor.layout != torch.strided:
            return ANYWHERE
        allocation = getattr(tensor.untyped_storage(), "allocation", None)
    return allocation.device if allocation else HOST


class _ThreadState(threading.local):
    index, default, forced = 0, HOST, None  # a new thread starts on the first GPU, as in CUDA


class _Allocation:
    """Lives as long as its storage does."""

    def __init__(self, gpu, device, size):
        self.gpu, self.device, self.size = gpu, device, size
        gpu.allocated += size
        gpu.peak = max(gpu.peak, gpu.allocated)

    def __del__(self):
        self.gpu.allocated -= self.size


class _Calls(TorchFunctionMode):
    """Stands between Python and torch: it reports a tensor's pretended device, and turns "cuda" into "cpu"."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, name, kwargs = self._gpu, getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            if field in ("device", "is_cuda", "is_cpu") and (device := device_of(args[0])).type == "cuda":
                return {"device": device, "is_cuda": True, "is_cpu": False}[field]
            return function(*args)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in MOVES and isinstance(args[0], Tensor):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return _pinned(args[0].clone())
        if name in HOST_READS:
            self._read(name, args[0])
        is_pinned, forced = kwargs.pop("pin_memory", False), None
        if kwargs.get("device") is not None and (forced := gpu._device(kwargs["device"])):
            kwargs["device"] = HOST
        if name in ("as_tensor", "asarray") and forced:
            return self._move("to", function(*args, **kwargs), forced)
        default = next((device for device in map(device_of, _tensors(args, kwargs)) if device.type == "cuda"), HOST)
        if default != HOST and torch.is_grad_enabled():  # autograd sends a number's gradient back to the host
            args = [_Move.apply(each, gpu, default, None) if _is_trained_number(each) else each for each in args]
        with gpu._placing(forced or default, forced):
            result = function(*args, **kwargs)
        if name in ("tensor", "new_tensor", "__deepcopy__") and (forced or default) != HOST:
            gpu._place(result, forced or default)
            if name != "__deepcopy__":
                gpu._wait()
        return _pinned(result) if is_pinned else result

    def _read(self, name, tensor):
        gpu = self._gpu
        if device_of(tensor).type != "cuda":
            if not tensor.is_meta and getattr(tensor.untyped_storage(), "arrives_after", -1) == gpu._waits_so_far:
                gpu._fail("the host reads a non-blocking copy from the device without having waited for it")
        elif name in ("numpy", "__array__"):
            gpu._fail("can't convert a cuda tensor to numpy", TypeError)
        elif name == "tolist":  # the others reach the dispatcher, which counts them
            gpu._wait()

    def _move(self, name, tensor, *args, **kwargs):
        gpu, copy = self._gpu, kwargs.pop("copy", False)
        if like := [each for each in args[:1] if isinstance(each, Tensor)]:
            device, dtype, non_blocking = (
                like[0].device if like[0].is_meta else device_of(like[0]),
                like[0].dtype,
                False,
            )
            device = None if device == ANYWHERE and not like[0].is_meta else device
        elif name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*map(_named, args), **_named_device(kwargs))
        else:
            device, dtype = (*args, kwargs.get("device"))[0] or name, None
            non_blocking = kwargs.get("non_blocking", False)
        target, options = device and gpu._device(device), {"dtype": dtype, "copy": copy}
        options["memory_format"] = kwargs.get("memory_format") or torch.preserve_format
        if not target or tensor.is_meta or target == device_of(tensor):
            return tensor.to(HOST if target else device, **options)
        if device_of(tensor) == ANYWHERE:
            gpu._place(tensor, target)
            return tensor.to(**options)
        moved = _Move.apply(tensor, gpu, target, dtype)
        gpu._copied(tensor, _pinned(moved) if non_blocking and target == HOST else moved, non_blocking)
        return moved


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, gpu, target, dtype):
        ctx.source = device_of(tensor), tensor.dtype
        with gpu._placing(target, target):
            return tensor.to(dtype=dtype, copy=True)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.to(*ctx.source), None, None, None


class _Operations(TorchDispatchMode):
    """Stands between torch and its kernels: it checks each operation's inputs, and tags its outputs."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        gpu, name, kwargs = self._gpu, function.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = _tensors(args, kwargs)
            device = gpu._thread.forced or self._common_device(name, inputs, args) or gpu._thread.default
            if device.type == "cuda" and _must_wait(function, name, args, kwargs):
                gpu._wait()
            if name == "histc" and device != HOST:  # only CUDA's takes integers
                result = function(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
            else:
                result = function(*args, **kwargs)
            if name == "copy_" and args[1].ndim:
                gpu._copied(args[1], args[0], args[2] if len(args) > 2 else kwargs.get("non_blocking"))
            given = {tensor.untyped_storage()._cdata for tensor in inputs if tensor.layout == torch.strided}
            for tensor in _tensors([result], {}):
                own = device_of(tensor)
                is_new = tensor.layout == torch.strided and tensor.untyped_storage()._cdata not in given
                gpu._place(tensor, device if is_new or (own == ANYWHERE and device != HOST) else own)
            return result

    def _common_device(self, name, inputs, args):
        """Return the device of an operation's result, or None if its inputs do not decide that."""
        if name in UNCHECKED or name == "copy_":
            return device_of(inputs[name == "copy_" and device_of(inputs[0]) == ANYWHERE])
        if name in INDEXING and device_of(args[0]) != HOST:
            inputs = [args[0], *(each for each in args[1] if each is not None and device_of(each) != HOST), *args[2:3]]
        written = args[0] if name.endswith("_") and isinstance(args[0], Tensor) else None
        # A number in a tensor on the host may join any operation, unless it is written to.
        devices = {device_of(each) for each in inputs if each.ndim or each is written or device_of(each) != HOST}
        if len(decided := devices - {ANYWHERE}) > 1:
            names = " and ".join(sorted(map(str, decided)))
            self._gpu._fail(f"Expected all tensors of {name} to be on the same device, but found {names}")
        return next(iter(decided or devices), HOST if inputs else None)


def _must_wait(function, name, args, kwargs):
    if name in INDEXING:  # for the number of places in a mask, or for indices to come from the host
        return any(each is not None and (each.dtype == torch.bool or device_of(each) == HOST) for each in args[1])
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return name == "is_nonzero" or (kwargs.get("output_size") is None and any(tag in function.tags for tag in tags))


def _tensors(args, kwargs):
    parts = (part for each in (*args, *kwargs.values()) for part in (each if type(each) in (list, tuple) else [each]))
    return [part for part in parts if isinstance(part, Tensor)]


def _is_trained_number(value):
    return isinstance(value, Tensor) and value.grad_fn and not value.ndim and device_of(value) == HOST


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _named(argument):
    """torch refuses a bare device number on a machine without an accelerator."""
    return f"cuda:{argument}" if type(argument) is int else argument


def _named_device(kwargs):
    return {key: _named(value) for key, value in kwargs.items()}


def _caller():
    """Return the innermost line of the project or of a test, after the library's line that it led to, if any."""
    frame, lines = sys._getframe(1), []
    while frame:
        file = frame.f_code.co_filename
        is_own = not file.startswith((*LIBRARIES, "<"))
        if is_own or (not lines and file != __file__ and not file.startswith(str(Path(torch.__file__).parent))):
            lines.append(f"{'/'.join(Path(file).parts[-2:])}:{frame.f_lineno}")
        if is_own:
            break
        frame = frame.f_back
    return " from ".join(lines)
