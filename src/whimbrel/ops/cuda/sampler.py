"""Sampling and scoring. All of it is queued behind the step, and the host waits only to read the result."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from whimbrel.ops.cuda.device import Device
from whimbrel.ops.cuda.kernels.rows import take_rows
from whimbrel.ops.cuda.kernels.sampling import choose, log_softmax
from whimbrel.ops.interface import SamplingRow

# Colder is the same as this, but would be zero to a GPU that flushes tiny floats.
_LOWEST_TEMPERATURE = 1e-30


def sample(gpu: Device, logits: Tensor, rows: Sequence[int], draws: Sequence[SamplingRow]) -> Tensor:
    """int32 [rows, 1]. Which kernels a draw takes depends on that draw alone, and so do its bits."""
    places_by_kind = defaultdict(list)
    for place, draw in enumerate(draws):
        is_edited = not (draw.repeated_ids is None and draw.bias_ids is None and draw.mask is None)
        is_filtered = draw.temperature > 0 and (draw.top_k > 0 or draw.top_p < 1 or draw.min_p > 0)
        places_by_kind[is_edited, is_filtered].append(place)
    out = logits.new_empty(len(draws), 1, dtype=torch.int32)
    for (are_edited, are_filtered), places in places_by_kind.items():
        own_logits, own_rows, own_draws = logits, [rows[at] for at in places], [draws[at] for at in places]
        if are_edited:
            own_logits = _copy_rows(gpu, logits, own_rows)
            own_rows = list(range(len(places)))
            _penalize(gpu, own_logits, own_draws)
            _add_biases(gpu, own_logits, own_draws)
            _mask(gpu, own_logits, own_draws)
        numbers = [
            (d.temperature and max(d.temperature, _LOWEST_TEMPERATURE), d.top_k, d.top_p, d.min_p, d.uniform, row, at)
            for d, row, at in zip(own_draws, own_rows, places, strict=True)
        ]
        choose(own_logits, gpu.send(np.array(numbers, np.float32)), out, are_filtered)
    return out


def score(
    gpu: Device, logits: Tensor, rows: Sequence[int], token_ids: Sequence[int], num_top: int
) -> tuple[Tensor, Tensor]:
    """Ids and their logprobs, [rows, 1 + num_top]: the given token, then the likeliest."""
    logprobs = log_softmax(_copy_rows(gpu, logits, rows))
    ids = gpu.send(np.array(token_ids, np.int64)[:, None])
    if num_top:
        # topk orders ties as it likes, and 16-bit logits have many. The id in the low bits leaves none.
        ranks = logprobs.abs().view(torch.int32).long() << 32
        ranks += torch.arange(logits.shape[1], device=logits.device)
        ids = torch.cat([ids, ranks.topk(num_top, largest=False).indices], dim=1)
    return ids, logprobs.gather(1, ids)


def _copy_rows(gpu: Device, logits: Tensor, rows: Sequence[int]) -> Tensor:
    return take_rows(logits, gpu.send(np.array(rows, np.int32)[:, None])).float()


def _penalize(gpu: Device, logits: Tensor, draws: Sequence[SamplingRow]) -> None:
    places, penalties = [], []
    for row, draw in enumerate(draws):
        if draw.repeated_ids is not None:
            places.append(draw.repeated_ids.astype(np.int64) + row * logits.shape[1])
            penalties.append(np.full(len(draw.repeated_ids), draw.repetition_penalty, np.float32))
    if places:
        flat, place, penalty = logits.view(-1), gpu.send(np.concatenate(places)), gpu.send(np.concatenate(penalties))
        old = flat.gather(0, place)
        flat.scatter_(0, place, torch.where(old > 0, old / penalty, old * penalty))


def _add_biases(gpu: Device, logits: Tensor, draws: Sequence[SamplingRow]) -> None:
    places, biases = [], []
    for row, draw in enumerate(draws):
        if draw.bias_ids is not None and draw.biases is not None:
            places.append(draw.bias_ids.astype(np.int64) + row * logits.shape[1])
            biases.append(draw.biases)
    if places:
        # Repeated ids are summed here, since the GPU would add them in any order.
        unique, which = np.unique(np.concatenate(places), return_inverse=True)
        sums = np.bincount(which, np.concatenate(biases)).astype(np.float32)
        logits.view(-1).index_add_(0, gpu.send(unique), gpu.send(sums))


def _mask(gpu: Device, logits: Tensor, draws: Sequence[SamplingRow]) -> None:
    if all(draw.mask is None for draw in draws):
        return
    words = np.full((len(draws), -(-logits.shape[1] // 32)), -1, np.int32)
    for row, draw in zip(words, draws, strict=True):
        if draw.mask is not None:
            row[:] = 0
            row[: len(draw.mask)] = draw.mask[: len(row)]
    bits = gpu.send(words)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
