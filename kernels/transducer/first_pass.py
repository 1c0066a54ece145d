"""Every cell's scores under a softmax over only its sample's C columns.

    logits(t, u) = dropout(activation(encoder[t] + predictor[u])) @ weight[columns].T + bias

A program takes a rectangle of 16 frames by 8 states. For a few channels at a time, it makes their
128 hidden rows from 24 rows of input, and multiplies them by the columns' weights on the tensor
cores. So a cell takes H * C multiply-adds and writes only its scores, and what it reads is shared
with the rest of its sample through the cache. Beyond 128 columns, the hidden rows are made again
for each further block, and the softmax keeps a running maximum.

The bound has room for rounding, but no more than the full product needs. So half-precision weights
get hidden rows in their own dtype, as they do there. Float32 is never rounded to TF32: on NVIDIA's
GPUs each operand is split in two, and three products of those parts keep about 21 bits.
"""

import torch
import triton
import triton.language as tl

from fastctc._primitives import cells as primitive
from fastctc._primitives.joiner import JoinerScores
from fastctc.kernels.common.dropout import dropout_factor, dropout_of
from fastctc.kernels.common.launch import INTERPRETED, block_size, ceil_div, launch
from fastctc.kernels.common.row_math import LOWEST, exp
from fastctc.kernels.common.row_tools import row_sum
from fastctc.kernels.transducer.hidden import VARYING, activated, as_arguments
from fastctc.kernels.transducer.places import (
    INF,
    TOKEN_FIELDS,
    duration_block,
    extent_of,
    fields_of,
    places_at,
    store_token_scores,
)

MAX_COLUMNS = 128  # of a block
_FRAMES = 16
_STATES = 8
_WEIGHT_BYTES = 64  # of each column, in one step of the product
_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def _multiply_add(
    hidden: tl.tensor, weights: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    hidden = hidden.to(weights.dtype)
    if _INTERPRETED:  # which would multiply the bits of bfloat16 as integers
        hidden = hidden.to(tl.float32)
        weights = weights.to(tl.float32)
    return tl.dot(hidden, weights, total, input_precision=PRECISION)


@triton.jit
def _classes_in(
    slot: tl.tensor,
    columns: tl.tensor,
    max_columns: tl.tensor,
    tokens: tl.tensor,
    durations: tl.tensor,
) -> tl.tensor:
    """The product's *slots* have the durations, then the columns, and then -1."""
    column = slot - durations
    token = tl.load(columns + column, mask=(column >= 0) & (column < max_columns), other=-1)
    return tl.where(column < 0, tokens + slot, token).to(tl.int64)


@triton.jit(do_not_specialize=[*VARYING, "max_columns", "tokens", "durations"])
def _joiner_scores_kernel(
    encoder: tl.tensor,
    predictor: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    time: tl.tensor,
    states: tl.tensor,
    width: tl.tensor,
    transcripts: tl.tuple,
    columns: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scores: tl.tensor,
    max_columns: tl.tensor,
    tokens: tl.tensor,
    durations: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    DURATIONS: tl.constexpr,
    FRAMES: tl.constexpr,
    STATES: tl.constexpr,
    SLOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    CELLS: tl.constexpr = FRAMES * STATES
    state_tiles = tl.cdiv(states, STATES)
    tiles = tl.cdiv(time, FRAMES) * state_tiles
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    first_frame = tl.program_id(0) % tiles // state_tiles * FRAMES
    first_state = tl.program_id(0) % state_tiles * STATES
    frames, size = extent_of(transcripts, sample)
    if (first_frame >= frames) | (first_state > size):
        return

    # A row past the sample's end repeats its last one, so that these loads need no mask for it.
    input_frame = tl.minimum(first_frame + tl.arange(0, FRAMES), frames - 1)
    input_state = tl.minimum(first_state + tl.arange(0, STATES), size)
    encoder += (sample * time + input_frame[:, None, None]) * width
    predictor += (sample * states + input_state[None, :, None]) * width
    columns += sample * max_columns

    cell = tl.arange(0, CELLS)[:, None]
    frame = first_frame + cell // STATES
    state = first_state + cell % STATES
    places = places_at(transcripts, sample, frame, state, frame < time, time, states)
    fields = fields_of(scores, places, durations)
    label_slot = tl.where(places.label >= 0, durations + places.label, -1)

    of_blank = tl.zeros((CELLS, 1), tl.float32)
    of_label = tl.where(places.label >= 0, 0.0, -INF)
    top = tl.full((CELLS, 1), LOWEST, tl.float32)
    rest = tl.zeros((CELLS, 1), tl.float32)
    for first_slot in range(0, durations + tl.minimum(size + 1, max_columns), SLOTS):
        slot = first_slot + tl.arange(0, SLOTS)[None, :]
        classes = _classes_in(slot, columns, max_columns, tokens, durations)
        logits = tl.zeros((CELLS, SLOTS), tl.float32)
        is_used = _classes_in(first_slot, columns, max_columns, tokens, durations) >= 0
        for first in range(0, tl.where(is_used, width, 0), CHANNELS):
            channel = first + tl.arange(0, CHANNELS)
            along = channel[None, None, :]
            of_frames = tl.load(encoder + along, mask=along < width, other=0.0)
            of_states = tl.load(predictor + along, mask=along < width, other=0.0)
            hidden = activated(tl.reshape(of_frames + of_states, (CELLS, CHANNELS)), ACTIVATION)
            if seed is not None:
                dropout = dropout_of(seed, threshold, kept_scale, sample, channel[None, :])
                hidden *= dropout_factor(dropout, frame * states + state)
            at = weight + classes * stride_v + channel[:, None].to(tl.int64) * stride_h
            weights = tl.load(at, mask=(classes >= 0) & (channel[:, None] < width), other=0.0)
            logits = _multiply_add(hidden, weights, logits, PRECISION)
        if bias is not None:
            logits += tl.load(bias + classes, mask=classes >= 0, other=0.0)

        of_blank += row_sum(tl.where(slot == durations, logits, 0.0))
        of_label += row_sum(tl.where(slot == label_slot, logits, 0.0))
        is_other = (slot > durations) & (classes >= 0) & (slot != label_slot)
        others = tl.where(is_other, logits, -INF)
        higher = tl.maximum(top, tl.max(others, 1, keep_dims=True))
        rest = rest * exp(top - higher) + row_sum(exp(others - higher))
        top = higher

        if first_slot < durations:
            alone = tl.where(slot < durations, logits, 0.0)
            of_durations = tl.sum(tl.reshape(alone, (CELLS, SLOTS // DURATIONS, DURATIONS)), 1)
            duration = tl.arange(0, DURATIONS)[None, :]
            is_wanted = places.counts & (duration < durations)
            tl.store(fields + TOKEN_FIELDS + duration, of_durations, mask=is_wanted)
    store_token_scores(fields, places.counts, of_blank, of_label, top, rest)


def joiner_scores(problem: JoinerScores) -> None:
    joiner, transcripts, columns, weight, bias, scores = problem
    batch, time, states, fields = scores.shape
    durations = fields - primitive.TOKEN_FIELDS
    max_columns = columns.shape[1]
    is_split = weight.dtype is torch.float32 and not torch.version.hip
    launch(
        _joiner_scores_kernel,
        (batch * ceil_div(time, _FRAMES) * ceil_div(states, _STATES),),
        *as_arguments(joiner),
        tuple(transcripts),
        columns,
        weight,
        bias,
        scores,
        max_columns,
        weight.shape[0] - durations,
        durations,
        *weight.stride(),
        ACTIVATION=joiner.activation,
        PRECISION="tf32x3" if is_split else "ieee",
        DURATIONS=duration_block(durations),
        FRAMES=_FRAMES,
        STATES=_STATES,
        SLOTS=block_size(durations + max_columns, primitive.MAX_DURATIONS, MAX_COLUMNS),
        CHANNELS=_WEIGHT_BYTES // weight.itemsize,
        num_warps=8,
    )
