"""Every type of intervention can be applied and written, and each safe form is safe."""

import inspect
import math

import pytest
import torch
from torch.nn import functional

from nanhunt.fix.edits.editor import WITHOUT_EDITOR, editor
from nanhunt.model import safe_forms
from nanhunt.model.codec import Tagged
from nanhunt.model.interventions.base import Combination, SourceEdit, Unchanged
from nanhunt.model.interventions.data import BatchEdit, Drop, SkipBatches
from nanhunt.probe.player.appliers.base import applier_of
from nanhunt.probe.player.appliers.ops import call_safely

TYPES = [kind for kind in Tagged.types.values() if not inspect.isabstract(kind)]
each_type = pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.__name__)


@each_type
def test_it_has_an_editor_or_a_reason_for_having_none(kind):
    has_editor = editor.dispatch(kind) is not editor.dispatch(object)
    assert has_editor != issubclass(kind, tuple(WITHOUT_EDITOR))


@each_type
def test_the_player_or_the_planner_applies_it(kind):
    if issubclass(kind, BatchEdit):
        assert issubclass(kind, (Drop, SkipBatches))
    elif kind not in (Unchanged, SourceEdit, Combination):
        assert applier_of(kind).__module__.startswith("nanhunt.probe.player.appliers")
    assert isinstance(kind.changes_forward, bool)


def ctc(x, **options):
    targets, lengths = torch.ones(1, 3, dtype=torch.long), ([len(x)], [3])
    return functional.ctc_loss(x.float().log_softmax(-1), targets, *lengths, **options)


def bce(x):
    return functional.binary_cross_entropy(x, torch.ones_like(x))


# By op: a call, and an operand at which it fails.
FAILING = {
    **{op: (getattr(torch, op), [0.0, -1.0, 2e-3]) for op in ("log", "log2", "log10")},
    **{op: (getattr(torch, op), [0.0, -1.0, 2e-3]) for op in ("sqrt", "rsqrt")},
    **{op: (getattr(torch, op), [1.0, -1.0, 1.5]) for op in ("acos", "asin", "atanh")},
    **{op: (getattr(torch, op), [1e3, 0.0]) for op in ("exp", "expm1")},
    "pow": (lambda x: x.pow(0.5), [0.0, -1.0]),
    "log1p": (torch.log1p, [-1.0, -2.0]),
    "softmax": (lambda x: x.softmax(0), [-math.inf, -math.inf]),
    "log_softmax": (lambda x: x.log_softmax(0), [-math.inf, -math.inf]),
    "binary_cross_entropy": (bce, [1.5, 0.5]),
    "div": (torch.div, [0.0, -2.0]),
    "reciprocal": (torch.reciprocal, [0.0, -2.0]),
    "linalg_cholesky_ex": (torch.linalg.cholesky, [[1.0, 1.0], [1.0, 1.0]]),
    "mean": (torch.mean, []),
    "mse_loss": (lambda x: functional.mse_loss(x, torch.zeros_like(x)), []),
    "nll_loss": (lambda x: functional.cross_entropy(x, torch.tensor([-100])), [[1.0, 2.0]]),
    "var": (torch.var, [3.0]),
    "std": (torch.std, [3.0]),
    "ctc_loss": (ctc, [[[1.0, 2.0]]]),
}


def is_sound(call, operand):
    try:
        result = call(operand)
        (gradient,) = torch.autograd.grad(result.sum(), operand)
    except RuntimeError:
        return False
    return bool(result.isfinite().all() and gradient.isfinite().all())


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", safe_forms.OPS)
def test_the_safe_form_has_a_finite_value_and_slope_where_the_op_has_none(op, dtype):
    function, values = FAILING[op]
    # There is no Cholesky kernel for 16 bits, so the op is always traced in float32.
    dtype = "float32" if op == "linalg_cholesky_ex" else dtype
    operand = torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)
    form = safe_forms.safe_form(op, dtype)

    def arguments(x):
        return (torch.ones_like(x), x) if op == "div" else (x,)

    assert not is_sound(lambda x: function(*arguments(x)), operand)
    assert is_sound(lambda x: call_safely(op, form, function, arguments(x), {}), operand)
    assert form.code.format(x="x") in form.advice
