"""What each op does along each axis of its tensors.

A rule gives the axes of each operand and result a label, as `einsum` does. Axes with equal labels
line up, and the op treats each position along them alike and apart from the others. It works across
an axis that has None, and across all of a tensor that has no labels. Views need no rule.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, Optional

import torch

from threadctx._libraries.torch.ops import Op, Source, tensors_in

Labels = list[tuple[Any, Sequence[Optional[Hashable]]]]
_Rule = Callable[[Op], Labels]

# They take nothing from their operand but its shape and dtype.
FACTORIES = frozenset(
    """
    empty_like full_like ones_like zeros_like new_empty new_empty_strided new_full new_ones
    new_zeros
    """.split()  # noqa: SIM905
)
RANKINGS = frozenset(("argmax", "argmin", "max", "min", "sort", "topk", "kthvalue"))
# They have no rule, but keep no plan or workspace outside PyTorch's allocator.
_ALSO_RECORDABLE = frozenset(
    """
    _embedding_bag _embedding_bag_forward_only _weight_norm_interface _softmax_backward_data
    _trilinear affine_grid_generator dot index_add index_copy index_fill repeat_interleave take
    """.split()  # noqa: SIM905
)
RULES: dict[str, _Rule] = {}


def rule_for(op: Op) -> _Rule | None:
    if "pointwise" in op.tags:
        return _elementwise
    is_given_its_result = any(each is not op["self"] for each in op.written)  # as by `out=`
    return None if is_given_its_result else RULES.get(op.name)


def is_recordable(op: Op) -> bool:
    if op.name.startswith("_fft"):  # PyTorch evicts cuFFT's plans, whose tables a graph reads
        return False
    is_listed = op.name in FACTORIES or op.name in _ALSO_RECORDABLE or not op.given
    has_rule = op.name in RULES or "pointwise" in op.tags
    return is_listed or has_rule or op.name.endswith("_backward")


def _for(names: str) -> Callable[[_Rule], _Rule]:
    def add(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return add


def _aligned(tensors: Iterable[Any], across: Collection[int] = ()) -> Labels:
    """From the right, as in broadcasting. `across` has axes counted from the right too."""
    return [
        (each, [None if axis in across else axis for axis in range(-each.dim(), 0)])
        for each in tensors_in(tensors)
    ]


def _one_axis(tensors: Iterable[Any], axis: int) -> Labels:
    return [
        (each, ["row" if at == axis % each.dim() else None for at in range(each.dim())])
        for each in tensors_in(tensors)
        if each.dim()
    ]


def _axes(op: Op, ndim: int) -> list[int]:
    """Those that `dim` names, from the right, or else all."""
    given = op.named.get("dim", op["dims"])
    axes = [given] if isinstance(given, int) else given or range(ndim)
    return [axis % max(ndim, 1) - ndim for axis in axes]


@_for(
    """
    _prelu_kernel _to_copy and copy fill floor_divide hardsigmoid hardswish hardtanh iand ior ixor
    log_sigmoid_forward masked_fill or polar complex repeat rsub softplus threshold where xor zero
    elu gelu leaky_relu mish celu native_dropout
    """
)
def _elementwise(op: Op) -> Labels:
    return _aligned([op.given, op.made])


@_for("isin bucketize")
def _against_a_list(op: Op) -> Labels:
    return _aligned([op.named.get("elements", op["self"]), op.made])


@_for(
    """
    _fft_c2c _fft_c2r _fft_r2c _log_softmax _safe_softmax _softmax cat cummax cummin cumprod cumsum
    flip glu linalg_cross logcumsumexp roll scatter scatter_add scatter_reduce slice_scatter sort
    topk
    """
)
def _along(op: Op) -> Labels:
    return _aligned([op.given, op.made], _axes(op, op.made[0].dim()))


@_for(
    """
    all amax amin aminmax any argmax argmin count_nonzero kthvalue linalg_vector_norm logsumexp max
    mean median min nansum norm prod std std_mean sum var var_mean
    """
)
def _reduction(op: Op) -> Labels:
    ((_, labels),) = found = _aligned([op["self"]], _axes(op, op["self"].dim()))
    kept = labels if op["keepdim"] else [label for label in labels if label is not None]
    return found + [(each, kept) for each in op.made]


@_for("stack")
def _stack(op: Op) -> Labels:
    labels: list[int | None] = list(range(-op.given[0].dim(), 0))
    labels.insert(op["dim"] % op.made[0].dim(), None)
    return [*_aligned(op.given), (op.made[0], labels)]


@_for("tril triu")
def _triangle(op: Op) -> Labels:
    return _aligned([op.given, op.made], (-2, -1))


@_for("constant_pad_nd")
def _pad(op: Op) -> Labels:
    return _aligned([op.given, op.made], [-1 - at // 2 for at, n in enumerate(op["pad"]) if n])


@_for("native_layer_norm _fused_rms_norm")
def _layer_norm(op: Op) -> Labels:
    return _aligned([op["input"], op.made[0]], range(-len(op["normalized_shape"]), 0))


@_for("mm bmm addmm baddbmm _addmm_activation _int_mm")
def _product(op: Op) -> Labels:
    *bias, left, right = op.given
    return _aligned([bias, op.made]) + _aligned([left], [-1]) + _aligned([right], [-2])


@_for("mv addmv")
def _product_with_a_vector(op: Op) -> Labels:
    *bias, matrix, vector = op.given
    return [*_aligned([bias, op.made]), (matrix, [-1, None]), (vector, [None])]


@_for("_cdist_forward _euclidean_dist")
def _distances(op: Op) -> Labels:
    ((_, labels),) = _aligned([op["x2"]])
    return _aligned(op.made) + _aligned([op["x1"]], [-1]) + [(op["x2"], [*labels[:-2], -1, None])]


@_for(
    """
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    """
)
def _attention(op: Op) -> Labels:
    return _aligned([op.given, op.made[0]], (-2, -1))


@_for(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d adaptive_max_pool2d adaptive_max_pool3d
    avg_pool2d avg_pool3d channel_shuffle convolution cudnn_grid_sampler grid_sampler_2d
    grid_sampler_3d max_pool2d_with_indices max_pool3d_with_indices native_group_norm
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """
)
def _by_sample(op: Op) -> Labels:
    return _one_axis([op.given[0], op["grid"], op.made], 0)


@_for("im2col col2im pixel_shuffle pixel_unshuffle")
def _by_image(op: Op) -> Labels:
    has_batch = max(op.given[0].dim(), op.made[0].dim()) > 3
    return _by_sample(op) if has_batch else []


@_for("native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training")
def _batch_norm(op: Op) -> Labels:
    """Instance norm is one that trains, with each sample's channels side by side."""
    if not op["training"]:
        return _one_axis([op["input"], op.made[0]], 0)
    return _one_axis([op["input"], op.made[0]], 1) + _one_axis(op.given[1:], 0)


@_for("_transformer_encoder_layer_fwd _native_multi_head_attention")
def _fused_layer(op: Op) -> Labels:
    mask = op["mask"] if op["mask_type"] else None
    return _one_axis([*map(op.named.get, ("src", "query", "key", "value")), mask, op.made], 0)


@_for("mkldnn_rnn_layer _cudnn_rnn")
def _recurrent(op: Op) -> Labels:
    if op["batch_sizes"]:
        return []
    is_first = op["batch_first"] and op.name == "_cudnn_rnn"
    states = [*map(op.named.get, ("hx", "cx", "hx_", "cx_")), *op.made[1:3]]
    states = [each for each in tensors_in(states) if each.dim() > 1]
    return _one_axis([op["input"], op.made[0]], 0 if is_first else 1) + _one_axis(states, -2)


@_for("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _recurrent_cell(op: Op) -> Labels:
    return _one_axis([op.given[:3], op.made], 0)


@_for("embedding")
def _embedding(op: Op) -> Labels:
    labels = range(op["indices"].dim())
    return [(op["indices"], labels), (op.made[0], [*labels, None])]


@_for("gather")
def _gather(op: Op) -> Labels:
    return _aligned([op["self"]], _axes(op, op["self"].dim())) + _aligned([op["index"], op.made])


@_for("index_select")
def _index_select(op: Op) -> Labels:
    axes = _axes(op, op["self"].dim())
    return _aligned([op["self"]], axes) + _aligned(op.made) + [(op["index"], axes)]


@_for("index _unsafe_index index_put _index_put_impl")
def _index(op: Op) -> Labels:
    """An axis that is indexed by its own positions, as in `x[arange(len(x)), y]`, lines up."""
    table, indexes = op["self"], dict(enumerate(op["indices"]))
    indexes = {axis: index for axis, index in indexes.items() if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indexes.values()):
        if len(op["indices"]) > 1 or op["values"] is None or op["values"].numel() != 1:
            return []
        return [(each, range(each.dim())) for each in (table, indexes[0], *op.made)]
    shared = [("index", at) for at in range(-max(index.dim() for index in indexes.values()), 0)]
    own: list[Hashable] = [None if axis in indexes else axis for axis in range(table.dim())]
    start = min(indexes) if max(indexes) - min(indexes) < len(indexes) else 0
    rest = [label for label in own if label is not None]
    picked, found = [*rest[:start], *shared, *rest[start:]], []
    for axis, index in indexes.items():
        labels = shared[len(shared) - index.dim() :]
        is_fixed = op.block_of(index).source is Source.CONSTANTS
        if is_fixed and table.shape[axis] in index.shape and _counts_up(index):
            own[axis] = labels[index.shape.index(table.shape[axis])]
        else:
            found.append((index, labels))
    if op["values"] is None:
        return [*found, (table, own), (op.made[0], picked)]
    values = op["values"], picked[len(picked) - op["values"].dim() :]
    return [*found, values, (table, own), (op.made[0], own)]


def _counts_up(index: Any) -> bool:
    return bool(index.flatten().tolist() == [*range(max(index.shape))])
