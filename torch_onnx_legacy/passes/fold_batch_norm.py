"""BatchNormalization(Conv(x, w, b)) -> Conv(x, w', b'), and the same after ConvTranspose."""

import functools
from typing import Any

import torch

from torch_onnx_legacy import ir
from torch_onnx_legacy.tensors.weights import Weight, weight_of


def fold_batch_norm(graph: ir.Graph) -> None:
    by_weight: dict[ir.Value | None, list[tuple[ir.Node, ir.Node]]] = {}
    for norm in ir.walk(graph):
        if (convolution := _convolution_before(norm)) is not None:
            by_weight.setdefault(convolution.inputs[1], []).append((convolution, norm))
    for weight, pairs in by_weight.items():
        # A weight that is also used in another way stays as it is, so that the file holds it once.
        if weight is not None and len(weight.uses) == len(pairs) and len({_ingredients(*p) for p in pairs}) == 1:
            folded = _folded(*pairs[0])
            for convolution, norm in pairs:
                _replace(convolution, norm, *folded)


def _convolution_before(norm: ir.Node) -> ir.Node | None:
    if (norm.domain, norm.op_type) != ("", "BatchNormalization") or len(norm.outputs) > 1:
        return None
    x = norm.inputs[0]
    node = x.producer if x is not None else None
    if x is None or node is None or node.domain or node.op_type not in ("Conv", "ConvTranspose"):
        return None
    is_fixed = all(weight_of(value) is not None for value in (*node.inputs[1:], *norm.inputs[1:]))
    return node if is_fixed and len(x.uses) == 1 and not x.is_graph_output else None


def _ingredients(convolution: ir.Node, norm: ir.Node) -> tuple[Any, ...]:
    groups = convolution.attribute("group", 1) if convolution.op_type == "ConvTranspose" else None
    return groups, norm.attribute("epsilon", 1e-5), *norm.inputs[1:], *convolution.inputs[1:]


def _folded(convolution: ir.Node, norm: ir.Node) -> tuple[ir.Value, ir.Value]:
    groups, epsilon, *values = _ingredients(convolution, norm)
    scale, shift, mean, variance, weight, *bias = (weight_of(value) for value in values)
    assert scale and shift and mean and variance and weight
    dtype, name = weight.torch_dtype, values[4].meta.get("name", "weight")
    recipes = {
        "weight": Weight(functools.partial(_weight, epsilon, groups), (scale, variance, weight), dtype, weight.sizes),
        "bias": Weight(
            functools.partial(_bias, epsilon, dtype),
            (scale, variance, shift, mean, *filter(None, bias)),
            dtype,
            mean.sizes,
        ),
    }
    results = []
    for role, recipe in recipes.items():
        results.append(ir.Value(const_value=recipe))
        results[-1].meta["name"] = (
            f"{name.removesuffix('weight')}{'.' * (not name.endswith('weight'))}{role}.BatchNormalization"
        )
    return results[0], results[1]


def _gain(epsilon: float, scale: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
    return scale.double() / (variance.double() + epsilon).sqrt()


def _weight(
    epsilon: float, groups: int | None, scale: torch.Tensor, variance: torch.Tensor, weight: torch.Tensor
) -> torch.Tensor:
    gain = _gain(epsilon, scale, variance).to(torch.promote_types(weight.dtype, torch.float32))
    spatial = (1,) * (weight.dim() - 2)
    if groups is None:
        return (weight * gain.reshape(-1, 1, *spatial)).to(weight.dtype)
    # A transposed convolution's weight is [inputs, outputs of one group, ...].
    return (weight.unflatten(0, (groups, -1)) * gain.reshape(groups, 1, -1, *spatial)).flatten(0, 1).to(weight.dtype)


def _bias(epsilon: float, dtype: torch.dtype, *tensors: torch.Tensor) -> torch.Tensor:
    scale, variance, shift, mean, *bias = tensors
    return ((sum(b.double() for b in bias) - mean.double()) * _gain(epsilon, scale, variance) + shift).to(dtype)


def _replace(convolution: ir.Node, norm: ir.Node, weight: ir.Value, bias: ir.Value) -> None:
    convolution.set_input(1, weight)
    convolution.set_input(2, bias)
    assert norm.graph is not None
    norm.graph.bypass(norm, convolution.outputs[0])
