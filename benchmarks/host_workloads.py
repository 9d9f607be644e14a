"""Training that the host limits: host_workloads.py WORKLOAD none|bare|nanhunt

It prints the processor time of the batches over that of a fixed task which runs between them,
since the speed of a shared machine changes from second to second.
"""

import ctypes
import os
import random
import sys
import time
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader


class Workload(NamedTuple):
    # Of a transformer with GPT-2's count of tensors in a layer. With none, it is an MLP.
    layers: int
    batches: int
    has_loader: bool = True


WORKLOADS = {
    "mlp": Workload(0, 2500),
    "gpt2-thin": Workload(12, 240),
    "gpt2-thin-no-loader": Workload(12, 240, has_loader=False),
    "gpt2-thin-ten-times": Workload(120, 60),
}
UNTIMED_BATCHES = 40


class BareRecorder:
    """A recorder's duties and no more: data, hash, random states, loss, and the gradient's size."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._parts: list[bytes] = []
        self._states: object = None
        self._file = os.open("bare.bin", os.O_WRONLY | os.O_CREAT)
        call, backward = nn.Module.__call__, torch.autograd.backward

        def calling(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if module is model:
                self._note_input(args[0])
            return call(module, *args, **kwargs)

        def going_back(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            self._parts.append(_bytes_of(loss))
            backward(loss, *args, **kwargs)

        nn.Module.__call__, torch.autograd.backward = calling, going_back  # type: ignore
        register_optimizer_step_pre_hook(self._write)

    def _note_input(self, tensor: torch.Tensor) -> None:
        data, generator = _bytes_of(tensor), _bytes_of(torch.get_rng_state())
        self._parts += [data, xxhash.xxh3_128_digest(data)]
        states = (generator, random.getstate(), np.random.get_state()[2])  # type: ignore[index]
        if states != self._states:
            self._states = states
            self._parts.append(generator)

    def _write(self, *_: object) -> None:
        joined = torch._utils._flatten_dense_tensors([each.grad for each in self._parameters])
        self._parts.append(_bytes_of(torch.stack([joined.dot(joined), *joined.aminmax()])))
        os.pwrite(self._file, b"".join(self._parts), 0)
        self._parts.clear()


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def fixed_task(rounds: int) -> float:
    """Its seconds. It is Python and small array ops, which no recorder sees."""
    began, matrix = time.thread_time(), np.ones((16, 16))
    for _ in range(rounds):
        {str(number): (matrix @ matrix).sum() for number in range(10)}
    return time.thread_time() - began


def build(workload: Workload) -> tuple[nn.Module, torch.optim.Optimizer, Any]:
    if not workload.layers:
        hidden = [
            part for size in (64, 128, 128) for part in (nn.Linear(size, 128), nn.LeakyReLU())
        ]
        model = nn.Sequential(*hidden, nn.Linear(128, 10))
        inputs, labels = (
            torch.randn(workload.batches, 32, 64),
            torch.randint(10, (workload.batches, 32)),
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9)
        return model, optimizer, list(zip(inputs, labels, strict=True))
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, workload.layers, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(50, 16), encoder, nn.Flatten(0, 1), nn.Linear(16, 50))
    batches = [(ids, ids.flatten()) for ids in torch.randint(50, (workload.batches, 2, 8))]
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), batches


def main(name: str, recorder: str) -> None:
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    model, optimizer, batches = build(workload)
    if recorder == "bare":
        BareRecorder(model)
    began = fixed = 0.0
    for number, (x, y) in enumerate(DataLoader(batches, None) if workload.has_loader else batches):
        if number == UNTIMED_BATCHES:
            began = time.process_time()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if began:
            fixed += fixed_task(3 + 3 * workload.layers)
    print((time.process_time() - began - fixed) / fixed)


if __name__ == "__main__":
    main(*sys.argv[1:])
