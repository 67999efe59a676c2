"""Drawing tokens from logits with given random numbers, so that no row depends on another."""

from __future__ import annotations

import torch
from torch import Tensor

from reward_server.runtime import runs_kernels
from training.policy.sampling import Sampling

FAILED_DRAW = -1


def sample(logits: Tensor, uniform: Tensor, recent: Tensor, sampling: Sampling) -> Tensor:
    """Draw a column for each row, or `FAILED_DRAW` where the logits are not numbers.

    `uniform` is [rows, 2] in float64, and `recent` is [rows, repetition window] columns. A
    repetition-aware draw that is among the recent ones is made again, from all other columns.
    """
    drawn = _draw(logits, uniform[:, 0], sampling)
    if not sampling.repetition_aware:
        return drawn
    others = logits.scatter(1, drawn.clamp(min=0)[:, None], -torch.inf)
    again = _draw(others, uniform[:, 1], Sampling(sampling.temperature))
    is_repeated = (recent == drawn[:, None]).sum(1) >= sampling.repetition_limit
    return torch.where(is_repeated & (drawn.minimum(again) != FAILED_DRAW), again, drawn)


def penalise_repeats(logits: Tensor, is_repeat: Tensor, penalty: float) -> Tensor:
    """Move the logits of repeats towards minus infinity, as transformers and vLLM do."""
    penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
    return torch.where(is_repeat, penalised, logits)


def _nucleus(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Zero the probabilities outside the top k, and after the token that crosses top_p."""
    if not sampling.top_k and sampling.top_p == 1:
        return probabilities
    columns = probabilities.shape[1]
    top = probabilities.topk(min(sampling.top_k or columns, columns)).values
    # CosyVoice takes top_p as a share of all the probability, and transformers of the top k's.
    mass = 1 if sampling.repetition_aware else top.sum(1, keepdim=True)
    kept = top.cumsum(1) - top < sampling.top_p * mass
    threshold = torch.where(kept, top, 1).amin(1, keepdim=True)
    return torch.where(probabilities >= threshold, probabilities, 0)


def _draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """Draw a column of the nucleus for each row, by its number in `uniform` [rows]."""
    if runs_kernels(logits.device):
        from training.generation.kernels import draws as kernels

        return kernels.draw(logits, uniform, sampling, FAILED_DRAW)
    probabilities = (logits / sampling.temperature).softmax(1)
    cumulative = _nucleus(probabilities, sampling).cumsum(1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    drawn = drawn[:, 0].clamp(max=logits.shape[1] - 1)
    return torch.where(probabilities[:, 0].isnan(), FAILED_DRAW, drawn)
