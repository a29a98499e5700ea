"""Runs ops on the GPU for tests that keep their tensors on the CPU, so one table serves both."""

import inspect

import torch

from tilewright import ops, runtime

_MARGIN = 256
_GUARD = 0x5A


def _extent(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + (last + 1) * tensor.itemsize


class _Copy:
    """The bytes of views of one storage, on the GPU between guards, and aligned as they were."""

    def __init__(self, views):
        self.start = min(_extent(view)[0] for view in views)
        size = max(_extent(view)[1] for view in views) - self.start
        storage = views[0].untyped_storage()
        self.host = torch.empty(0, dtype=torch.uint8).set_(storage)[self.start :][:size]
        self.lead = _MARGIN + (storage.data_ptr() + self.start) % _MARGIN
        total = (self.lead + size + 2 * _MARGIN) // _MARGIN * _MARGIN
        padded = torch.full((total,), _GUARD, dtype=torch.uint8)
        padded[self.lead :][:size] = self.host
        self.bytes = padded.cuda()

    def view(self, tensor):
        offset = (self.lead + _extent(tensor)[0] - self.start) // tensor.itemsize
        return self.bytes.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def bring_back(self):
        after = self.bytes.cpu()
        inside = after[self.lead :][: len(self.host)]
        self.host.copy_(inside)
        inside.fill_(_GUARD)
        assert (after == _GUARD).all(), "a guard was overwritten"


def _mirrored(op):
    def call(*args, **kwargs):
        arguments = inspect.signature(op).bind(*args, **kwargs).arguments
        lists = {
            name: value for name, value in arguments.items() if isinstance(value, list | tuple)
        }
        for name, tensors in lists.items():
            arguments.update({(name, i): tensor for i, tensor in enumerate(tensors)})
        by_storage = {}
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and value.numel() == 0:
                arguments[name] = value.cuda()
            elif isinstance(value, torch.Tensor):
                by_storage.setdefault(value.untyped_storage().data_ptr(), {})[name] = value.detach()
        copies = [_Copy(list(views.values())) for views in by_storage.values()]
        for copy, views in zip(copies, by_storage.values(), strict=True):
            arguments.update({name: copy.view(view) for name, view in views.items()})
        for name, tensors in lists.items():
            arguments[name] = [arguments.pop((name, i)) for i in range(len(tensors))]
        op(**arguments)
        for copy in copies:
            copy.bring_back()
        runtime.check_cuda_faults()

    return call


def mirror_ops(monkeypatch):
    for name in ops.__all__:
        if inspect.isfunction(op := getattr(ops, name)):
            monkeypatch.setattr(ops, name, _mirrored(op))
