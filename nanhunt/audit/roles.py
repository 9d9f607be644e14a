"""What a tensor is for, as far as its name and shape tell. The role picks its limits."""

import re
from collections.abc import Iterable
from typing import Literal

from nanhunt.tensors.lazy import RawTensor

Role = Literal[
    "weight",  # learned, or a copy of what is: EMA and master weights
    "buffer",  # part of the model, and not known to be learned
    "statistic",  # running figures, scales and counters of the model, which may be huge
    "momentum",
    "second_moment",
    "optimizer",  # any other optimizer state
    "bookkeeping",  # of the training loop, where Inf is a common "none yet"
    "integer",
]
MODEL_ROLES = ("weight", "buffer", "statistic")

_MOMENTUM = re.compile(r"momentum_buffer|momentum|exp_avg|grad_avg|exp_avg_diff|moment1|mu")
_SECOND_MOMENT = re.compile(
    r"(max_)?exp_avg_sq(_row|_col)?|square_avg|acc_delta|sum|row_var|col_var|variance|moment2|nu"
)
# Megatron puts the parameter's name last.
MEGATRON_STATE = re.compile(r"optimizer\.state\.(exp_avg(?:_sq)?)\.(?P<parameter>.+)")
_UNMISTAKABLE = re.compile(r"exp_avg|momentum_buffer|square_avg")
_OPTIMIZER = re.compile(
    r"(^|[./_])(optim|optimi[sz]er|opt)(s|_\w+|[A-Z\d]\w?)?[./]|(^|\.)state\.\d+\."
)
_MASTER = re.compile(r"fp32_(flat_)?groups|fp32_from_|master|(^|\.)(fp32_)?param$")
_LOOP = re.compile(
    r"(^|[./])(callbacks|loops|(lr_?)?schedulers?|opt_param_scheduler|hyper_parameters|hparams"
    r"|(training_)?args|config|cfg|rng\w*|random_\w*states?\w*|param_groups|\w*metrics?|history"
    r"|train_results|(amp_|grad_|loss_)?scaler)(_\d+|_state|_state_dict)?([./]|$)"
)
_SENTINEL = re.compile(r"(^|_)(best|worst|kth|loss|losses|score|metric|fitness)(_|$)|mode_worse")
_STATISTIC = re.compile(
    r"(^|_)(var|variance|std|mean|count|counts|counter|steps?|num|n|iter|iteration|epoch|total"
    r"|sum|size|scale|scales|amax|absmax|min|max|freqs?|frequencies|positions?|ids|idx|index"
    r"|indices|timesteps?|sigmas|tokens|seen|seed|grad|avg|bins|edges|histogram)(_|$)"
)
_LEARNED = re.compile(
    r"(^|_)(weights?|bias|kernel|embeddings?|embed|gamma|beta|params?|lora_[ab]|[wb]\d*)(_|$)"
)
_KERAS_OPTIMIZER = re.compile(r"(^|[./])optimizer/vars/\d+$")
_KERAS_STATISTIC = re.compile(r"batch_normalization\w*/vars/[23]$|/normalization\w*/vars/")


def leaf(name: str) -> str:
    return name[max(name.rfind("."), name.rfind("/")) + 1 :]


def role_of(tensor: RawTensor) -> Role:
    if not tensor.dtype.inexact:
        return "integer"
    name = tensor.name.removesuffix("._values")
    last = leaf(name).lower().partition(":")[0]
    if _UNMISTAKABLE.search(last):
        return _optimizer_role(last)
    if moment := MEGATRON_STATE.search(name):
        return _optimizer_role(moment[1])
    if (
        last in ("weight", "bias") or "embed" in last
    ):  # a layer may well be called `opt`, `metric` or `scaler`
        return "weight"
    if _LOOP.search(name) or (len(tensor.shape) < 2 and _SENTINEL.search(last)):
        return "bookkeeping"
    if _MASTER.search(name):
        return "weight"
    if _OPTIMIZER.search(name):
        if _KERAS_OPTIMIZER.search(name):
            return "optimizer"
        if "state" in name or _optimizer_role(last) != "optimizer":
            return _optimizer_role(last)
    if _STATISTIC.search(last) or _KERAS_STATISTIC.search(name):
        return "statistic"
    if _LEARNED.search(last) or len(tensor.shape) > 1 or "/vars/" in name:
        return "weight"
    return "statistic" if tensor.elements == 1 else "buffer"


def packed_in_floats(tensors: Iterable[RawTensor]) -> set[str]:
    """bitsandbytes can keep 4-bit codes in a float tensor, whose values then mean nothing."""
    split = (tensor.name.partition(".quant_state.bitsandbytes__") for tensor in tensors)
    return {name for name, marker, _ in split if marker}


def _optimizer_role(key: str) -> Role:
    if _SECOND_MOMENT.fullmatch(key):
        return "second_moment"
    return "momentum" if _MOMENTUM.fullmatch(key) else "optimizer"


def is_named_as_learned(name: str) -> bool:
    return bool(_LEARNED.search(leaf(name).lower()) or _MASTER.search(name) or "/vars/" in name)
