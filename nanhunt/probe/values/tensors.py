"""Get at the values of the script's tensors without making the host wait for a device."""

import ctypes
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from nanhunt.errors import NanhuntError
from nanhunt.probe import torch_api

_WEIGHT_SAMPLE = 2**17
_MEMORY: Any = (ctypes.c_char * (sys.maxsize // 2)).from_address(0)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host. From an accelerator it is valid once a later `Fence` has been passed."""
    if tensor.is_cuda or not is_accelerator(tensor.device):
        return tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
    # `to` would ask for pinned memory, which not every accelerator has.
    return torch.empty_like(tensor, device="cpu").copy_(tensor.detach(), non_blocking=True)


@cache
def is_accelerator(device: torch.device) -> bool:
    current = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    return current is not None and current.type == device.type


def as_figure(name: str, value: Any) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return to_host(value)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise NanhuntError(f"{name} is not a single number, so it cannot be logged.") from None


class Fence:
    """Marks the work that is queued on the accelerators in use."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        streams = map(torch.accelerator.current_stream, filter(is_accelerator, devices))
        self._events = [stream.record_event() for stream in streams]

    def passed(self) -> bool:
        return all(event.query() for event in self._events)

    def wait(self) -> None:
        for event in self._events:
            if not event.query():
                event.synchronize()


def weight_sample(
    parameters: list[torch.Tensor], size: int = _WEIGHT_SAMPLE
) -> torch.Tensor | None:
    """An even sample of the weights, so that measuring an update takes little memory."""
    local = map(torch_api.local_part, parameters)
    plain = [p.detach() for p in local if is_plain(p) and not p.is_complex() and p.numel()]
    # A sharded model frees the memory of its whole parameters between passes.
    plain = [p for p in plain if p.device == plain[0].device and p.untyped_storage().nbytes()]
    stride = (sum(p.numel() for p in plain) // size) | 1
    parts = [(p.view(-1) if p.is_contiguous() else p[0].reshape(-1))[::stride] for p in plain]
    return torch.cat(parts).float() if parts else None


def bytes_at(address: int, size: int) -> bytes:
    """A copy of some host memory. `ctypes.string_at` takes several times as long to set out."""
    return bytes(_MEMORY[address : address + size])


def is_plain(tensor: torch.Tensor) -> bool:
    plain_type = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    return plain_type and tensor.layout is torch.strided and not tensor.is_nested


def measurable(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's floating-point values, if it has any."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    if torch_api.is_opaque(torch_api.local_part(tensor)) and not tensor.is_nested:
        return None
    values = torch_api.dense_values(tensor.detach())
    if values.numel() == 0 or "float4" in str(values.dtype):
        return None
    return values.float() if values.element_size() == 1 else values
