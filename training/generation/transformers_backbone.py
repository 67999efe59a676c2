"""Generation on transformers' own forward pass, for a model that ours does not run."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.generation.utils import ALL_CACHE_NAMES

from reward_server.runtime import unplanned_attention
from training.generation.architecture import plain_model, product_type


@contextmanager
def as_served(model: Any, dtype: torch.dtype) -> Iterator[Any]:
    """Yield the model with its products in `dtype`, and without dropout, as our own passes are."""
    network, is_half = plain_model(model), dtype != torch.float32
    was_training = network.training
    try:
        with (
            torch.autocast(network.device.type, dtype if is_half else None, enabled=is_half),
            unplanned_attention(),
        ):
            yield network.eval()
    finally:
        network.train(was_training)


@dataclass
class _Cohort:
    """Sequences that began together. They share one cache, in which those that end stay on."""

    rows: dict[int, int]  # of the sequences that go on, by their first slots
    ids: Tensor  # [sequences, longest], padded on the left
    mask: Tensor
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that the model gives it


class TransformersBackbone:
    """Takes the calls of a `PolicyBackbone`, and runs the model itself, in place."""

    fused = False

    def __init__(
        self,
        model: Any,
        head_rows: Sequence[int],
        device: torch.device,
        half: bool,
        cache_tokens: int,
    ) -> None:
        self.device = device
        self.dtype = product_type(model.config, device, half)
        self.cache_tokens = cache_tokens
        self.longest_sequence = getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self._model = model.to(device, torch.float32)
        self._head_rows = torch.tensor(head_rows, device=device)
        self._parameters = inspect.signature(type(plain_model(model)).forward).parameters
        self._cohorts: list[_Cohort] = []

    def refresh(self, model: Any) -> None:
        self._model = model

    def __call__(
        self, ids: Tensor, positions: Tensor, slots: Tensor, prompts: Sequence[int], wanted: Tensor
    ) -> Tensor:
        """Return the logits after each sequence's last token, which are all that may be wanted."""
        first_slots = (slots - positions)[wanted].tolist()
        *prompt_ids, next_ids = ids.split([*prompts, len(ids) - sum(prompts)])
        self._go_on(dict(zip(first_slots[len(prompts) :], next_ids.tolist(), strict=True)))
        self._begin(dict(zip(first_slots, prompt_ids, strict=False)))
        logits_by_slot: dict[int, Tensor] = {}
        for cohort in self._cohorts:
            logits = self._run(cohort)
            logits_by_slot |= {slot: logits[row] for slot, row in cohort.rows.items()}
        return torch.stack([logits_by_slot[slot] for slot in first_slots])

    def _go_on(self, id_by_slot: dict[int, int]) -> None:
        for cohort in self._cohorts:
            cohort.rows = {slot: row for slot, row in cohort.rows.items() if slot in id_by_slot}
            column = [0] * len(cohort.ids)
            for slot, row in cohort.rows.items():
                column[row] = id_by_slot[slot]
            cohort.ids = torch.cat([cohort.ids, cohort.ids.new_tensor(column)[:, None]], dim=1)
            cohort.mask = F.pad(cohort.mask, (0, 1), value=1)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]

    def _begin(self, prompt_by_slot: dict[int, Tensor]) -> None:
        """A model that cannot be told its positions gets no padding, which would shift them."""
        groups = defaultdict(list)
        for slot, prompt in prompt_by_slot.items():
            groups["position_ids" in self._parameters or -len(prompt)].append(slot)
        for group in groups.values():
            padded = pad_sequence([prompt_by_slot[slot] for slot in group], True, -1, "left")
            rows = {slot: row for row, slot in enumerate(group)}
            self._cohorts.append(_Cohort(rows, padded.clamp(min=0), (padded >= 0).long()))

    def _run(self, cohort: _Cohort) -> Tensor:
        new = slice(-1 if cohort.cache else 0, None)
        inputs: dict[str, Any] = {"input_ids": cohort.ids[:, new], **cohort.cache}
        if "position_ids" in self._parameters:
            last = self.longest_sequence and self.longest_sequence - 1  # for rows that have ended
            inputs["position_ids"] = (cohort.mask.cumsum(1) - 1).clamp(0, last)[:, new]
            inputs["attention_mask"] = cohort.mask
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        with as_served(self._model, self.dtype) as network:
            output = network(**inputs, use_cache=True)
        cohort.cache = {name: output[name] for name in ALL_CACHE_NAMES if name in output}
        return output.logits[:, -1, self._head_rows].float()
