"""Every cell's scores under a softmax over only its sample's C columns.

    logits(t, u) = dropout(activation(encoder[t] + predictor[u])) @ weight[columns].T + bias

A first launch gathers each sample's *small layer*. Its rows are *slots*: the durations, filled up
to a power of two, then the columns, and then empty ones up to a whole block.

A program of the second takes up to 16 frames by 8 states. For a few channels at a time, it makes
their 128 hidden rows from 24 rows of input, and multiplies them by the columns' weights on the
tensor cores. So a cell takes H * C multiply-adds and writes only its scores, and what it reads is
shared with the rest of its sample through the cache. Beyond 128 slots, the hidden rows are made
again for each further block, and the softmax keeps a running maximum.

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
    BLANK,
    INF,
    LABEL,
    REST,
    TOKEN_FIELDS,
    TOP,
    duration_block,
    extent_of,
    fields_of,
    places_at,
)

_LEAST_SLOTS = 32  # of a block, as is the next
MAX_SLOTS = 128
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


@triton.jit(do_not_specialize=["slots", "max_columns", "tokens", "durations", "first_column"])
def _small_layer_kernel(
    columns: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    small_weight: tl.tensor,
    small_bias: tl.tensor,
    slots: tl.tensor,
    max_columns: tl.tensor,
    tokens: tl.tensor,
    durations: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    SLOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """An empty slot gets weights of zero, and a bias of -inf."""
    sample = (tl.program_id(0) // (slots // SLOTS)).to(tl.int64)
    slot = tl.program_id(0) % (slots // SLOTS) * SLOTS + tl.arange(0, SLOTS)[:, None]
    row = sample * slots + slot
    column = slot - first_column
    is_column = (column >= 0) & (column < max_columns)
    token = tl.load(columns + sample * max_columns + column, mask=is_column, other=-1)
    source = tl.where(slot < durations, tokens + slot, token)
    offset = 0.0 if bias is None else tl.load(bias + source, mask=source >= 0, other=0.0)
    tl.store(small_bias + row, tl.where(source >= 0, offset, -INF))
    for first in range(0, width, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        at = weight + source * stride_v + channel.to(tl.int64) * stride_h
        values = tl.load(at, mask=(source >= 0) & (channel < width), other=0.0)
        tl.store(small_weight + row * width + channel, values, mask=channel < width)


@triton.jit(do_not_specialize=[*VARYING, "blocks", "durations"])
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
    small_weight: tl.tensor,
    small_bias: tl.tensor,
    scores: tl.tensor,
    blocks: tl.tensor,
    durations: tl.tensor,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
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

    cell = tl.arange(0, CELLS)[:, None]
    frame = first_frame + cell // STATES
    state = first_state + cell % STATES
    places = places_at(transcripts, sample, frame, state, frame < time, time, states)
    fields = fields_of(scores, places, durations)
    slot = tl.arange(0, SLOTS)[None, :]

    of_label = tl.zeros((CELLS, 1), tl.float32)
    top = tl.full((CELLS, 1), LOWEST, tl.float32)
    rest = tl.zeros((CELLS, 1), tl.float32)
    for block in range(tl.minimum(blocks, tl.cdiv(FIRST_COLUMN + size + 1, SLOTS))):
        first_row = (sample * blocks + block) * SLOTS
        weight_rows = small_weight + (first_row + slot) * width
        logits = tl.broadcast_to(tl.load(small_bias + first_row + slot), (CELLS, SLOTS))
        for first in range(0, width, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)
            along = channel[None, None, :]
            of_frames = tl.load(encoder + along, mask=along < width, other=0.0)
            of_states = tl.load(predictor + along, mask=along < width, other=0.0)
            hidden = tl.reshape(activated(of_frames + of_states, ACTIVATION), (CELLS, CHANNELS))
            if seed is not None:
                dropout = dropout_of(seed, threshold, kept_scale, sample, channel[None, :])
                hidden *= dropout_factor(dropout, frame * states + state)
            down = channel[:, None]
            weights = tl.load(weight_rows + down, mask=down < width, other=0.0)
            logits = _multiply_add(hidden, weights, logits, PRECISION)

        if block == 0:
            of_blank = row_sum(tl.where(slot == FIRST_COLUMN, logits, 0.0))
            tl.store(fields + BLANK, of_blank, mask=places.counts)
            if FIRST_COLUMN > 0:
                _store_durations(fields, places.counts, logits, durations, FIRST_COLUMN)
        blank_slot = FIRST_COLUMN - block * SLOTS  # which is negative after the first block
        label_slot = blank_slot + places.label
        of_label += row_sum(tl.where(slot == label_slot, logits, 0.0))
        others = tl.where((slot <= blank_slot) | (slot == label_slot), -INF, logits)
        higher = tl.maximum(top, tl.max(others, 1, keep_dims=True))
        rest = rest * exp(top - higher) + row_sum(exp(others - higher))
        top = higher
    tl.store(fields + LABEL, tl.where(places.label >= 0, of_label, -INF), mask=places.counts)
    tl.store(fields + TOP, top, mask=places.counts)
    tl.store(fields + REST, rest, mask=places.counts)


@triton.jit
def _store_durations(
    fields: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    durations: tl.tensor,
    ROOM: tl.constexpr,
) -> None:
    """From the first `ROOM` slots. A tile cannot be sliced, so zeros are added for the others."""
    CELLS: tl.constexpr = logits.shape[0]
    SLOTS: tl.constexpr = logits.shape[1]
    alone = tl.where(tl.arange(0, SLOTS)[None, :] < ROOM, logits, 0.0)
    of_durations = tl.sum(tl.reshape(alone, (CELLS, SLOTS // ROOM, ROOM)), 1)
    duration = tl.arange(0, ROOM)[None, :]
    tl.store(fields + TOKEN_FIELDS + duration, of_durations, mask=counts & (duration < durations))


def _frames_of_a_program() -> int:
    """Only the tensor cores of sm_90 and sm_100 read their weights from shared memory. On other
    GPUs those take registers too, and 16 frames would spill."""
    if INTERPRETED:
        return 16
    target = triton.runtime.driver.active.get_current_target()
    return 16 if target.backend == "cuda" and 90 <= target.arch < 120 else 8


def joiner_scores(problem: JoinerScores) -> None:
    joiner, transcripts, columns, weight, bias, scores = problem
    batch, time, states, fields = scores.shape
    classes, width = weight.shape
    durations = fields - primitive.TOKEN_FIELDS
    max_columns = columns.shape[1]
    first_column = duration_block(durations) if durations else 0
    block = block_size(first_column + max_columns, _LEAST_SLOTS, MAX_SLOTS)
    blocks = ceil_div(first_column + max_columns, block)
    slots = blocks * block

    small_weight = weight.new_empty(batch, slots, width)
    small_bias = scores.new_empty(batch, slots)
    launch(
        _small_layer_kernel,
        (batch * slots // _LEAST_SLOTS,),
        columns,
        weight,
        bias,
        small_weight,
        small_bias,
        slots,
        max_columns,
        classes - durations,
        durations,
        first_column,
        width,
        *weight.stride(),
        SLOTS=_LEAST_SLOTS,
        CHANNELS=128,
        num_warps=8,
    )

    frames = _frames_of_a_program()
    is_split = weight.dtype is torch.float32 and not torch.version.hip
    launch(
        _joiner_scores_kernel,
        (batch * ceil_div(time, frames) * ceil_div(states, _STATES),),
        *as_arguments(joiner),
        tuple(transcripts),
        small_weight,
        small_bias,
        scores,
        blocks,
        durations,
        ACTIVATION=joiner.activation,
        PRECISION="tf32x3" if is_split else "ieee",
        FIRST_COLUMN=first_column,
        FRAMES=frames,
        STATES=_STATES,
        SLOTS=block,
        CHANNELS=_WEIGHT_BYTES // weight.itemsize,
        num_warps=8,
        num_stages=2 if weight.dtype is torch.float32 else 3,  # within 48 KiB of shared memory
        maxnreg=255,  # or ptxas spills, to fit one more program on an SM
    )
