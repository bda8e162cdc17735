"""Bias, dropout, residual and layer or RMS norm in one pass each way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tfmp.kernels.fp8.casts import Fp8Outputs, scale_for, scale_inputs, shaped_for
from tfmp.kernels.interface import Tensor
from tfmp.kernels.triton.launch import Launch, Noise, Shaped, dropped, integers, last_first, like

# 528 programs are one full wave on an H100: 4 on each of its 132 multiprocessors.
TILING = {"forward_elements": 1024, "backward_elements": 1024, "backward_programs": 528, "num_warps": 4, "stages": 3}


@triton.jit
def _normalise(
    x: tl.tensor, inside: tl.tensor, HIDDEN: tl.constexpr, EPSILON: tl.constexpr, CENTRE: tl.constexpr
) -> Any:
    if CENTRE:
        x = x - tl.sum(x, 1)[:, None] / HIDDEN
    centred = tl.where(inside, x, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1) / HIDDEN + EPSILON)[:, None]
    return centred * inverse_deviation, inverse_deviation


@triton.jit
def add_norm_forward(
    residual: tl.tensor, branch: tl.tensor, bias: tl.tensor, gamma: tl.tensor, beta: tl.tensor, row_keys: tl.tensor,
    site: tl.tensor, amax: tl.tensor, entry: tl.tensor, total: tl.tensor, normed: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
    EPSILON: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    CENTRE: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    tokens, columns = (last_first() * TILE + tl.arange(0, TILE))[:, None], tl.arange(0, COLUMNS)[None, :]
    inside, at = (tokens < TOKENS) & (columns < HIDDEN), tokens.to(tl.int64) * HIDDEN + columns
    scale = scale_for(normed, amax, entry)
    x = tl.load(residual + at, inside, 0.0)
    if ADD:
        y = tl.load(branch + at, inside, 0.0).to(tl.float32) + tl.load(bias + columns, columns < HIDDEN, 0.0)
        y = dropped(y, row_keys, tl.load(site), tokens, columns, TOKENS, WIDTH, HIDDEN, THRESHOLD, KEEP_SCALE)
        x = (y + x.to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, x, inside)
    unit, _ = _normalise(x.to(tl.float32), inside, HIDDEN, EPSILON, CENTRE)
    y = unit * tl.load(gamma + columns, columns < HIDDEN, 0.0) + tl.load(beta + columns, columns < HIDDEN, 0.0)
    tl.store(normed + at, (y * scale).to(normed.dtype.element_ty), inside)


@triton.jit
def add_norm_backward(
    total: tl.tensor, d_total: tl.tensor, d_normed: tl.tensor, gamma: tl.tensor, row_keys: tl.tensor, site: tl.tensor,
    amax: tl.tensor, entry: tl.tensor, d_residual: tl.tensor, d_branch: tl.tensor, partial_sums: tl.tensor,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
    TILES: tl.constexpr, STAGES: tl.constexpr, EPSILON: tl.constexpr, THRESHOLD: tl.constexpr, KEEP_SCALE: tl.constexpr,
    CENTRE: tl.constexpr, APART: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the weights' gradients over its own tokens, so the result is deterministic."""
    columns = tl.arange(0, COLUMNS)[None, :]
    gain, site = tl.load(gamma + columns, columns < HIDDEN, 0.0), tl.load(site)
    scale = scale_for(d_branch, amax, entry)
    d_bias = tl.zeros((TILE, COLUMNS), tl.float32)
    d_gamma, d_beta = d_bias, d_bias
    for tile in tl.range(TILES, num_stages=STAGES):
        tokens = (((TILES - 1 - tile) * tl.num_programs(0) + tl.program_id(0)) * TILE + tl.arange(0, TILE))[:, None]
        inside, at = (tokens < TOKENS) & (columns < HIDDEN), tokens.to(tl.int64) * HIDDEN + columns
        x = tl.load(total + at, inside, 0.0).to(tl.float32)
        d_y = tl.load(d_normed + at, inside, 0.0).to(tl.float32)
        d_x = tl.load(d_total + at, inside, 0.0).to(tl.float32)
        unit, inverse_deviation = _normalise(x, inside, HIDDEN, EPSILON, CENTRE)
        d_unit = d_y * gain
        if CENTRE:
            drift = (tl.sum(d_unit, 1)[:, None] + unit * tl.sum(d_unit * unit, 1)[:, None]) / HIDDEN
        else:
            drift = unit * tl.sum(d_unit * unit, 1)[:, None] / HIDDEN
        d_x += (d_unit - drift) * inverse_deviation
        tl.store(d_residual + at, d_x.to(total.dtype.element_ty), inside)
        d_x = dropped(d_x, row_keys, site, tokens, columns, TOKENS, WIDTH, HIDDEN, THRESHOLD, KEEP_SCALE)
        if APART:
            tl.store(d_branch + at, (d_x * scale).to(d_branch.dtype.element_ty), inside)
        d_bias += d_x
        d_gamma += d_y * unit
        d_beta += d_y
    sums = partial_sums + tl.program_id(0) * 3 * HIDDEN + columns
    tl.store(sums, tl.sum(d_bias, 0)[None, :], columns < HIDDEN)
    tl.store(sums + HIDDEN, tl.sum(d_gamma, 0)[None, :], columns < HIDDEN)
    tl.store(sums + 2 * HIDDEN, tl.sum(d_beta, 0)[None, :], columns < HIDDEN)


class Settings(NamedTuple):
    epsilon: float
    subtracts_mean: bool
    noise: Noise


def forward(inputs: Sequence[Tensor], row_keys: Tensor, settings: Settings, fp8: Fp8Outputs | None) -> Launch:
    """From the residual, the branch, the bias, gamma and beta, gives the sum and its norm, which may be in fp8.

    Without a branch, there is no sum to write.
    """
    residual, branch, *vectors = inputs
    constants = _constants(settings, residual, TILING["forward_elements"]) | {"ADD": branch is not None}
    programs = triton.cdiv(constants["TOKENS"], constants["TILE"])
    outputs = Shaped((1,), residual.dtype.name) if branch is None else like(residual), shaped_for(residual, fp8)
    inputs = (
        residual,
        residual if branch is None else branch,
        *vectors,
        row_keys,
        integers(settings.noise.site),
        *scale_inputs(fp8),
    )
    return Launch(add_norm_forward, programs, inputs, outputs, constants)


def backward(
    total: Tensor,
    upstream: Sequence[Tensor],
    gamma: Tensor,
    row_keys: Tensor,
    settings: Settings,
    fp8: Fp8Outputs | None,
) -> Launch:
    """Gives the residual's gradient, the branch's, which may be in fp8, and partial sums of the three vectors'.

    Unless the constant APART is set, the first two are the same, and only the first is written.
    """
    is_apart = bool(settings.noise.threshold or fp8)
    d_branch = shaped_for(total, fp8) if is_apart else Shaped((1,), total.dtype.name)
    constants = _constants(settings, total, TILING["backward_elements"])
    tiles = triton.cdiv(constants["TOKENS"], constants["TILE"] * TILING["backward_programs"])
    programs = triton.cdiv(constants["TOKENS"], constants["TILE"] * tiles)
    return Launch(
        add_norm_backward,
        programs,
        (total, *upstream, gamma, row_keys, integers(settings.noise.site), *scale_inputs(fp8)),
        (like(total), d_branch, Shaped((programs, 3, constants["HIDDEN"]), "float32")),
        constants | {"TILES": tiles, "STAGES": TILING["stages"], "APART": is_apart},
    )


def _constants(settings: Settings, x: Tensor, tile_elements: int) -> dict[str, Any]:
    rows, width, hidden = x.shape
    columns = triton.next_power_of_2(hidden)
    sizes = {"TOKENS": rows * width, "WIDTH": width, "HIDDEN": hidden, "COLUMNS": columns}
    tiling = {"TILE": max(1, tile_elements // columns), "num_warps": TILING["num_warps"]}
    return (
        sizes | tiling | settings.noise.constants() | {"EPSILON": settings.epsilon, "CENTRE": settings.subtracts_mean}
    )
