"""How far the packed update's gradient is from that of transformers' own forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from training.policy.frames import trains_predictor, writes_frames
from training.update.forward import PolicyForward


def gradient_errors(
    model: Any,
    legal: Sequence[Sequence[int]],
    dtype: torch.dtype,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
) -> dict[str, float]:
    """Return the relative errors in `dtype`, ours and transformers', against transformers in fp32.

    The loss is GRPO's, with advantages of 1 and -1 in turn.
    """
    device = model.device
    forward = PolicyForward.of(model, legal, 1.0, dtype)
    prompt_rows, completion_rows = (
        [torch.tensor(ids, device=device) for ids in rows]
        for rows in forward.numbered(prompts, completions, stop=0)
    )
    advantages = (-1.0) ** torch.arange(len(prompts), device=device)

    def log_prob(row: int) -> Tensor:
        if writes_frames(model):
            by_codebook = model.log_probs(prompts[row], completions[row]).sum(0)
            return by_codebook.sum() if trains_predictor(model) else by_codebook[0]
        completion = completion_rows[row]
        ids = torch.cat([prompt_rows[row], completion[:-1]])[None]
        logits = model(ids, use_cache=False).logits[0, -len(completion) :].float()
        totals = (logits[n :: len(legal), own].logsumexp(1).sum() for n, own in enumerate(legal))
        return logits.gather(1, completion[:, None]).sum() - sum(totals)

    def run_transformers(autocast: bool) -> None:
        for row, advantage in enumerate(advantages):
            with torch.autocast(device.type, dtype if autocast else None, enabled=autocast):
                loss = advantage * log_prob(row)
            loss.backward()

    def run_packed() -> None:
        padded_prompts = pad_sequence(prompt_rows, True, -1, padding_side="left")
        padded_completions = pad_sequence(completion_rows, True, -1)
        ids = torch.cat([padded_prompts, padded_completions], dim=1)
        scores = forward(model, ids.clamp(min=0), ids >= 0, padded_completions.shape[1])
        (advantages[:, None] * scores.log_probs).sum().backward()

    exact = _gradient(model, lambda: run_transformers(autocast=False))
    autocast = _gradient(model, lambda: run_transformers(autocast=dtype != torch.float32))
    packed = _gradient(model, run_packed)
    return {
        "gradient_error": float((packed - exact).norm() / exact.norm()),
        "transformers_gradient_error": float((autocast - exact).norm() / exact.norm()),
    }


def _gradient(model: Any, backward: Callable[[], None]) -> Tensor:
    """Return it flat and on the host, so that it takes none of a capped GPU's memory."""
    model.zero_grad()
    backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradient = torch.cat([weight.grad.flatten().cpu() for weight in trained])
    model.zero_grad()
    return gradient
