"""What a tensor is for, as far as its name and shape tell. The role picks its limits."""

import re
from collections.abc import Container
from typing import Literal

from nanhunt.tensors.lazy import RawTensor, Shape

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


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({words})(_|$)")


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
_RECORD_SO_FAR = re.compile(r"(^|_)(best|worst|kth)(_|$)|mode_worse")
# Inside a model, such a name may as well be a parameter's.
_SCORE = re.compile(r"((state|meta|extra|train\w*)\.)?(\w+_)?(loss|losses|score|metric|fitness)")
_COUNTER = _any_word(
    "count|counts|counter|steps?|num|n|iter|iteration|epoch|total|sum|size|amax|absmax|min|max"
    "|freqs?|frequencies|positions?|ids?|idx|index|indices|timesteps?|sigmas|tokens|seen|seed|grad"
    "|avg|bins|edges|histogram|running|moving"
)
_MOMENT = _any_word("var|variance|std|mean")
_SCALE = _any_word("scales?")
_SCALED_THING = _any_word("loss|cur|weight|input|output|act|activation|inv|global|kv|k|v|q")
_NORM = re.compile(r"norm|(^|[._/])ln(\d|_|\.|/)", re.IGNORECASE)
_LEARNED = _any_word(r"weights?|bias|kernel|embeddings?|embed|gamma|beta|params?|lora_[ab]|[wb]\d*")
# What is trained more often than not.
_OFTEN_LEARNED = _any_word("log|logits?|temperature|alpha|gain|gate|token|emb|query|queries")
_HEAD = re.compile(r"^([a-z_]+\.){0,2}(classifier(\.\d+)?|fc|head|score)\.(weight|bias)$")
_VOCABULARY = re.compile(r"embed|wte|shared|lm_head|vocab|predictions|(^|\.)output\.weight")
_KERAS_OPTIMIZER = re.compile(r"(^|[./])optimizer/vars/\d+$")
_KERAS_STATISTIC = re.compile(r"batch_normalization\w*/vars/[23]$|/normalization\w*/vars/")


def leaf(name: str) -> str:
    return name[max(name.rfind("."), name.rfind("/")) + 1 :]


def role_of(tensor: RawTensor, names: Container[str]) -> Role:
    """`names` are those of all the checkpoint's tensors."""
    if not tensor.dtype.inexact:
        return "integer"
    name = tensor.name.removesuffix("._values")
    last = leaf(name).lower().partition(":")[0]
    if _UNMISTAKABLE.search(last):
        return _optimizer_role(last)
    if moment := MEGATRON_STATE.search(name):
        return _optimizer_role(moment[1])
    # A layer may well be called `opt`, `metric` or `scaler`.
    if last in ("weight", "bias") or "embed" in last:
        return "weight"
    if len(tensor.shape) < 2 and _is_bookkeeping(name, last):
        return "bookkeeping"
    if _MASTER.search(name):
        return "weight"
    if _KERAS_OPTIMIZER.search(name):
        return "optimizer"
    if _OPTIMIZER.search(name) and ("state" in name or _optimizer_role(last) != "optimizer"):
        return _optimizer_role(last)
    return _role_in_model(tensor, name, last, names)


def _is_bookkeeping(name: str, last: str) -> bool:
    if may_be_learned(name):
        return False
    return bool(_LOOP.search(name) or _RECORD_SO_FAR.search(last) or _SCORE.fullmatch(name.lower()))


def _role_in_model(tensor: RawTensor, name: str, last: str, names: Container[str]) -> Role:
    if _COUNTER.search(last) or _KERAS_STATISTIC.search(name):
        return "statistic"
    if _OFTEN_LEARNED.search(last):
        return "weight"
    if _SCALE.search(last):
        has_zero_point = f"{name.removesuffix('scale')}zero_point" in names
        if has_zero_point or _SCALED_THING.search(last):
            return "statistic"
        return "weight" if _NORM.search(name) else "buffer"
    if _MOMENT.search(last):
        return "statistic"
    if _LEARNED.search(last) or len(tensor.shape) > 1 or "/vars/" in name:
        return "weight"
    return "statistic" if tensor.elements == 1 else "buffer"


def _optimizer_role(key: str) -> Role:
    if _SECOND_MOMENT.fullmatch(key):
        return "second_moment"
    return "momentum" if _MOMENTUM.fullmatch(key) else "optimizer"


def is_named_as_learned(name: str) -> bool:
    return bool(_LEARNED.search(leaf(name).lower()) or _MASTER.search(name) or "/vars/" in name)


def may_be_learned(name: str) -> bool:
    """Whether its name suggests a parameter, so that its values alone earn it no exemption."""
    return is_named_as_learned(name) or bool(_OFTEN_LEARNED.search(leaf(name).lower()))


def is_in_optimizer(name: str) -> bool:
    """Such as a master copy of a weight."""
    return bool(_MASTER.search(name) or _OPTIMIZER.match(name))


def is_head(name: str) -> bool:
    """Whether it is of the last layer, which a fine-tune for another task makes anew."""
    return bool(_HEAD.search(name))


def is_resized_on_purpose(name: str, old: Shape, new: Shape) -> bool:
    """Whether a vocabulary has grown, or a classifier has other classes."""
    if not (old and new) or old[1:] != new[1:]:
        return False
    return is_head(name) or (new[0] > old[0] and bool(_VOCABULARY.search(name)))
