"""Rewrites what torch's exporter leaves of snnTorch's neurons, of BatchNorm and of attention into fewer nodes.

Only the folding of BatchNorm changes any rounding.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, RemoveUnusedNodesPass, ShapeInferencePass
from onnxscript.rewriter.pattern import Constant, RewriteRule, RewriteRuleSet

_CHANNELS_LAST = [0, 2, 3, 1]


def simplify(model: ir.Model) -> None:
    for rules in _RULES:  # Each set matches what the one before it wrote.
        RewriteRuleSet(rules).apply_to_model(model)
        RemoveUnusedNodesPass()(model)
    for step in (CommonSubexpressionEliminationPass(), ShapeInferencePass()):
        step(model)


def constant_array(value: ir.Value | None) -> Any:
    """Return None for a tensor that is computed, or left out."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def stored(op: Any, name: str, array: Any) -> Any:
    """Add a constant to the replacement that `op` builds."""
    return op.initializer(ir.tensor(np.asarray(array, order="C"), name=name))


def _exactly(number: float) -> Constant:
    return Constant(number, rel_tol=0, abs_tol=0)


def _excess_is_positive(op: Any, potential: Any, threshold: Any) -> Any:
    return op.Greater(op.Sub(potential, threshold), _exactly(0))


def _above_threshold(op: Any, potential: Any, threshold: Any) -> Any:
    return op.Greater(potential, threshold)


def _masked_by_spikes(op: Any, potential: Any, threshold: Any) -> Any:
    return op.Mul(op.Sub(_exactly(1), op.Cast(op.Greater(potential, threshold))), potential)


def _has_one_threshold(context: Any, potential: ir.Value, threshold: ir.Value) -> bool:
    return (
        potential.dtype == ir.DataType.FLOAT
        and constant_array(threshold) is not None
        and constant_array(threshold).ndim == 0
    )


def _reset_to_zero(op: Any, potential: Any, threshold: Any) -> Any:
    """ThresholdedRelu keeps what lies above its `alpha`, so the difference keeps the rest."""
    return op.Sub(potential, op.ThresholdedRelu(potential, alpha=constant_array(threshold).item()))


def _leaky_step(op: Any, potential: Any, decay: Any, current: Any) -> Any:
    reset = op.Sub(potential, op.ThresholdedRelu(potential, _outputs=["fired"]))
    return op.Add(op.Mul(decay, reset), current)


def _negated_limits(decay: Any, fired: Any) -> np.ndarray:
    """Return -decay times the highest potential that does not fire, and times the lowest that does."""
    threshold = np.float32(fired.producer().attributes.get_float("alpha", 1.0))
    return -constant_array(decay) * np.array([threshold, np.nextafter(threshold, np.float32(np.inf))])


def _decay_keeps_limits_apart(context: Any, decay: Any, fired: Any, **_: Any) -> bool:
    is_scalar = constant_array(decay) is not None and constant_array(decay).ndim == 0
    return is_scalar and bool(np.diff(_negated_limits(decay, fired)) < 0)


def _leaky_step_in_three_nodes(op: Any, potential: Any, decay: Any, current: Any, fired: Any) -> Any:
    """Once the decayed potential is negated, ThresholdedRelu keeps exactly the neurons that did not fire."""
    factor = stored(op, f"{fired.name}.negated_decay", -constant_array(decay))
    kept = op.ThresholdedRelu(op.Mul(potential, factor), alpha=_negated_limits(decay, fired)[1].item())
    return op.Sub(current, kept)


def _normalised_rows(op: Any, x: Any) -> Any:
    """BatchNorm1d on a channels-last map, which is flattened to (positions, channels) and then restored."""
    rows = op.Reshape(x, _allow_other_inputs=True, _outputs=["rows"])
    normalised = op.BatchNormalization(rows, _allow_other_inputs=True, _outputs=["normalised"])
    return op.Reshape(normalised, _allow_other_inputs=True, _outputs=["restored"])


def _normalised_product(op: Any, x: Any, weight: Any) -> Any:
    return _normalised_rows(op, op.MatMul(x, weight, _outputs=["product"]))


def _normalised_convolution(op: Any, x: Any, weight: Any) -> Any:
    convolved = op.Conv(x, weight, _allow_other_inputs=True, _outputs=["convolved"])
    return _normalised_rows(op, op.Transpose(convolved, perm=_CHANNELS_LAST, _outputs=["product"]))


def _can_fold(context: Any, weight: Any, product: Any, rows: Any, normalised: Any, restored: Any, **found: Any) -> bool:
    norm = normalised.producer()
    bias = found["convolved"].producer().inputs[2:] if "convolved" in found else ()
    return (
        all(constant_array(each) is not None for each in (weight, *bias, *norm.inputs[1:]))
        and not norm.attributes.get_int("training_mode")
        and None not in (product.shape, rows.shape)
        and (len(rows.shape), rows.shape[-1], restored.shape) == (2, product.shape[-1], product.shape)
        and ("convolved" in found or constant_array(weight).ndim == 2)
    )


def _gain_and_offset(normalised: Any) -> tuple[np.ndarray, np.ndarray]:
    norm = normalised.producer()
    scale, shift, mean, variance = (constant_array(each).astype(np.float64) for each in norm.inputs[1:])
    gain = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    return gain, shift - gain * mean


def _folded_parameters(op: Any, normalised: Any, weight: np.ndarray, bias: np.ndarray) -> list[Any]:
    """They are named after the BatchNorm's output, because two layers may share their parameters."""
    parameters = {f"{normalised.name}.weight": weight, f"{normalised.name}.bias": bias}
    return [stored(op, name, array.astype(np.float32)) for name, array in parameters.items()]


def _folded_product(op: Any, x: Any, weight: Any, normalised: Any, **_: Any) -> Any:
    gain, offset = _gain_and_offset(normalised)
    weight, bias = _folded_parameters(op, normalised, constant_array(weight) * gain, offset)
    return op.Add(op.MatMul(x, weight), bias)


def _folded_convolution(op: Any, x: Any, weight: Any, convolved: Any, normalised: Any, **_: Any) -> Any:
    (gain, offset), node = _gain_and_offset(normalised), convolved.producer()
    offset += gain * sum(map(constant_array, node.inputs[2:]))
    parameters = _folded_parameters(op, normalised, constant_array(weight) * gain[:, None, None, None], offset)
    return op.Transpose(op.Conv(x, *parameters, **node.attributes), perm=_CHANNELS_LAST)


def _keys_transposed_as_a_stack(op: Any, keys: Any) -> Any:
    stack = op.Reshape(keys, _allow_other_inputs=True, _outputs=["stack"])
    return op.Reshape(op.Transpose(stack, perm=[0, 2, 1]), _allow_other_inputs=True, _outputs=["transposed"])


def _swaps_last_axes(context: Any, keys: Any, stack: Any, transposed: Any) -> bool:
    if None in (keys.shape, stack.shape, transposed.shape) or len(keys.shape) != 4:
        return False
    groups, heads, tokens, width = keys.shape
    return stack.shape[1:] == (tokens, width) and transposed.shape[:] == (groups, heads, width, tokens)


def _transposed_keys(op: Any, keys: Any, **_: Any) -> Any:
    return op.Transpose(keys, perm=[0, 1, 3, 2])


_RULES = (
    [
        RewriteRule(_normalised_product, _folded_product, _can_fold),
        RewriteRule(_normalised_convolution, _folded_convolution, _can_fold),
        RewriteRule(_keys_transposed_as_a_stack, _transposed_keys, _swaps_last_axes),
        RewriteRule(_excess_is_positive, _above_threshold, remove_nodes=False),
    ],
    [RewriteRule(_masked_by_spikes, _reset_to_zero, _has_one_threshold, remove_nodes=False)],
    [RewriteRule(_leaky_step, _leaky_step_in_three_nodes, _decay_keeps_limits_apart)],
)
