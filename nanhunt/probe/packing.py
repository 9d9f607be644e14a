"""Batches as plain trees with byte leaves, and back. Nothing is pickled."""

import ctypes
import json
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from nanhunt.probe.gauges import is_plain, to_host
from nanhunt.runs.samples import leaves

Tree = Any
_DEEPEST = 12
_LABEL_NAMES = ("label", "target")
# `ctypes.string_at` takes a 32-bit size.
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class NotRebuildable(Exception):
    """The batch holds an object that could not be stored."""


class _Arriving:
    """A device tensor's bytes, which reach the host later."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = to_host(tensor)

    def __bytes__(self) -> bytes:
        return tensor_bytes(self._copy)


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    """Not by way of `numpy()`, after which the script could no longer resize its tensor."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return bytes(_bytes_at(tensor.data_ptr(), tensor.nbytes))


def tensor_from(data: bytes, dtype: str, shape: list[int]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    # The clone has torch's own alignment, on which the last bits of a matmul can depend.
    return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape).clone()


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def pack(value: Any, depth: int = 0) -> Tree:
    if isinstance(value, torch.Tensor):
        return _pack_tensor(value)
    kind = type(value)
    if value is None or kind in (bool, int, float, str, bytes):
        return value
    if depth > _DEEPEST:
        return {"opaque": kind.__name__}
    depth += 1
    if kind is list:
        return [pack(item, depth) for item in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"array": value.tobytes(), "dtype": value.dtype.str, "shape": shape}
    tree = {"class": [kind.__module__, kind.__qualname__]}
    if isinstance(value, tuple | list):
        return tree | {"items": [pack(item, depth) for item in value]}
    if isinstance(value, UserDict):
        # Not its other attributes: a BatchEncoding keeps native tokenizer objects there.
        others = {k: v if isinstance(v, int | str) else None for k, v in vars(value).items()}
        return tree | {"fields": _pairs(others | {"data": value.data}, depth)}
    if isinstance(value, dict):
        return tree | {"pairs": _pairs(value, depth)}
    if (fields := _fields(value)) and not callable(value):
        return tree | {"fields": _pairs(fields, depth)}
    return {"opaque": kind.__name__}


def _pack_tensor(tensor: torch.Tensor) -> Tree:
    if not is_plain(tensor) or tensor.is_quantized or tensor.is_meta:
        return {"opaque": "tensor"}
    data = tensor_bytes(tensor) if tensor.is_cpu else _Arriving(tensor)
    tree = {"tensor": data, "dtype": dtype_name(tensor), "shape": list(tensor.shape)}
    if not tensor.is_cpu:
        tree["device"] = str(tensor.device)
    if not tensor.is_contiguous():
        tree["order"] = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return tree


def _pairs(mapping: Mapping[Any, Any], depth: int) -> Tree:
    return [[pack(key, depth), pack(item, depth)] for key, item in mapping.items()]


def _fields(value: Any) -> dict[str, Any]:
    slots = (s for kind in type(value).__mro__ for s in vars(kind).get("__slots__", ()))
    named = {s: getattr(value, s) for s in slots if not s.startswith("__") and hasattr(value, s)}
    return named | dict(getattr(value, "__dict__", {}))


def unpack(tree: Tree, adjust: Callable[[torch.Tensor], torch.Tensor] = lambda t: t) -> Any:
    if isinstance(tree, list):
        return [unpack(item, adjust) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        tensor = tensor_from(bytes(tree["tensor"]), tree["dtype"], tree["shape"])
        if order := tree.get("order"):
            tensor = tensor.permute(order).contiguous().permute(np.argsort(order).tolist())
        on_cpu = tree.get("device", "cpu").startswith("cuda") and not torch.cuda.is_available()
        return adjust(tensor if on_cpu else tensor.to(tree.get("device", "cpu")))
    if "array" in tree:
        array = np.frombuffer(tree["array"], tree["dtype"]).copy()
        return array[0] if tree["shape"] is None else array.reshape(tree["shape"])
    if "opaque" in tree:
        raise NotRebuildable(tree["opaque"])
    kind = _loaded_class(*tree["class"])
    if "items" in tree:
        items = unpack(tree["items"], adjust)
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if "pairs" in tree:
        mapping = kind.__new__(kind)
        for key, item in unpack(tree["pairs"], adjust):
            mapping[key] = item
        return mapping
    instance = object.__new__(kind)
    for name, item in unpack(tree["fields"], adjust):
        object.__setattr__(instance, name, item)
    return instance


def _loaded_class(module: str, name: str) -> Any:
    """Only a class that the script has imported itself, and only as a container."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        raise NotRebuildable(name)
    return found


def hashes(trees: list[Tree]) -> tuple[str | None, str | None]:
    """Of the inputs and of the labels: the last of a sequence, or what is named like a label."""
    digests: list[Any] = [None, None]
    for tree in trees:
        found = list(leaves(tree))
        for position, (path, leaf) in enumerate(found):
            name = path.rpartition(".")[2].lower()
            last = 0 < position == len(found) - 1 and "." not in path
            is_label = last or name == "y" or any(word in name for word in _LABEL_NAMES)
            digests[is_label] = digests[is_label] or xxhash.xxh3_64()
            data = leaf.get("tensor", leaf.get("array")) if isinstance(leaf, dict) else None
            if data is None:
                data = leaf if isinstance(leaf, bytes) else json.dumps(leaf).encode()
            digests[is_label].update(bytes(data))
    inputs, labels = (digest and digest.hexdigest() for digest in digests)
    return inputs, labels


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """The tensors of a live batch or of a module's output."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < 4:
        if isinstance(value, Mapping):
            value = list(value.values())
        elif hasattr(value, "__dataclass_fields__"):
            value = list(_fields(value).values())
        if isinstance(value, list | tuple):
            for item in value:
                yield from tensors_in(item, depth + 1)
