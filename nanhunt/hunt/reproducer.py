"""Run the op that first went non-finite, on the inputs that it had.

Needs only torch and safetensors. Exits 1 when the result holds NaN or Inf.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

HERE = Path(__file__).parent


def build(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [build(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if "number" in value:
        return float(value["number"])
    return getattr(torch, value["constant"].removeprefix("torch."))


def show(name: str, tensor: torch.Tensor) -> int:
    finite = tensor[tensor.isfinite()].double().abs()
    nan, inf = int(tensor.isnan().sum()), int(tensor.isinf().sum())
    largest = f"{finite.max().item():.3g}" if finite.numel() else "none"
    print(f"{name}: {tensor.dtype} {list(tensor.shape)}, largest {largest}, {nan} NaN, {inf} Inf")
    return nan + inf


def main() -> int:
    call = json.loads((HERE / "call.json").read_text())
    tensors = load_file(HERE / "inputs.safetensors")
    lost = sum(show(name, tensor) for name, tensor in tensors.items())
    if call["op"] is None:
        print("The batch's data was non-finite before any op touched it.")
        return int(lost > 0)
    namespace, name, overload = call["op"].split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    arguments = {key: build(value, tensors) for key, value in call["arguments"].items()}
    result = op(**arguments)
    # An op that works in place on a list returns nothing.
    results = arguments["self"] if result is None else result
    results = results if isinstance(results, list | tuple) else [results]
    print(f"{call['op']} gives")
    return int(sum(show("result", each) for each in results if each is not None) > 0)


if __name__ == "__main__":
    sys.exit(main())
