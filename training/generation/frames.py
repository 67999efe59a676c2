"""Generating frames of several codes. A whole frame, with all of its draws, is one CUDA graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reward_server.runtime import on_device
from training.generation.backbone import PolicyBackbone
from training.generation.draws import FAILED_DRAW, penalise_repeats, sample
from training.generation.generator import (
    CACHE_TOKENS,
    GRAPH_TOKENS,
    MAX_RUNNING_SEQUENCES,
    Generation,
    TokenGenerator,
)
from training.policy.frames import Frame, FrameInputs, FramePrompt, code_sums, writes_frames
from training.policy.prompt_format import PromptFormat
from training.policy.sampling import Sampling

# The columns of a step's table, which has a row for each sequence:
_POSITION = 0
_SLOT = 1
_SEAT = 2
_MAY_END = 3
_TEXT = 4  # the token that is fed next, along with the frame that this step draws
_UNIFORM = 5  # a random number for each codebook


class FrameBackbone(PolicyBackbone):
    """A model of `training.policy.frames`, laid out for generation along with its predictor."""

    def __init__(
        self,
        model: Any,
        prompt_format: PromptFormat,
        device: torch.device,
        half: bool,
        cache_tokens: int,
    ) -> None:
        super().__init__(model, prompt_format.writable, device, half, cache_tokens)
        self._codebooks = prompt_format.vocabulary.codebooks
        self._codes = prompt_format.vocabulary.codes
        later_rows = range((self._codebooks - 1) * self._codes)
        slots = max(GRAPH_TOKENS) * self._codebooks
        self._predictor = PolicyBackbone(model.predictor, later_rows, device, half, slots)
        self._predictor.longest_sequence = self._codebooks
        self._text, self._narrow = (_on(device, each) for each in _modules(model))
        self._narrowed = self._narrowed_tables()

    def refresh(self, model: Any) -> None:
        super().refresh(model)
        self._predictor.refresh(model.predictor)
        for own, module in zip((self._text, self._narrow), _modules(model), strict=True):
            own.load_state_dict(module.state_dict())
        for stored, table in zip(self._narrowed, self._narrowed_tables(), strict=True):
            stored.copy_(table)

    def embed(self, inputs: FrameInputs) -> Tensor:
        return inputs.embedded(self._text, self._embedding, self._predictor._embedding)

    def embed_frames(self, codes: Tensor, text: Tensor) -> Tensor:
        return self._text(text) + code_sums(codes, self._embedding, self._predictor._embedding)

    def complete_frames(
        self, states: Tensor, first: Tensor, choose: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """Return [rows, codebooks], given the first codes and the states that drew them.

        `choose` picks each row's code, from its logits and the number of the codebook.
        """
        first_table, later_table = self._narrowed
        rows = len(first)
        slots = torch.arange(rows * self._codebooks, device=self.device).view(rows, -1).T.flatten()
        layout = self._predictor.layout(slots % self._codebooks, slots)  # place by place
        codes = [first]
        x = torch.cat([self._narrow(states.float()), first_table[first]])
        for place in range(1, self._codebooks):
            end = (place + 1) * rows
            states = self._predictor.hidden_states(x, layout.part(slice(end - len(x), end)))
            own = slice((place - 1) * self._codes, place * self._codes)
            logits = self._predictor.logits(states[-rows:], own)
            codes.append(choose(logits, place))
            x = later_table[own][codes[-1]]
        return torch.stack(codes, dim=1)

    def log_probs(self, prompt: FramePrompt, frames: Sequence[Frame]) -> Tensor:
        """Score frames as [frames, codebooks], for comparing with the model's own `log_probs`.

        It takes as many as a step has rows, and overwrites the cache, so nothing may be running.
        """
        inputs = FrameInputs.of([prompt], [(prompt, frames)], self.device)
        x, codes = self.embed(inputs)[:-1], inputs.codes[len(prompt) :]
        positions = torch.arange(len(x), device=self.device)
        layout = self.layout(positions, positions + 1, [len(x)])
        states = self.hidden_states(x, layout)[-len(frames) :]
        scores = []

        def choose(logits: Tensor, codebook: int) -> Tensor:
            scores.append(logits.log_softmax(1).gather(1, codes[:, codebook, None]))
            return codes[:, codebook]

        self.complete_frames(states, choose(self.logits(states), 0), choose)
        return torch.cat(scores, dim=1)

    @torch.no_grad()
    def _narrowed_tables(self) -> list[Tensor]:
        """Return both embeddings at the predictor's width, which saves it a product a code."""
        return [self._narrow(table) for table in (self._embedding, self._predictor._embedding)]


def _draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    no_recent_draws = uniform[:, None][:, :0]
    return sample(logits, uniform[:, None], no_recent_draws, sampling)


def _modules(model: Any) -> tuple[nn.Module, nn.Module]:
    return model.text, model.predictor.narrow


def _on(device: torch.device, module: nn.Module) -> nn.Module:
    """Copy a module to the device. Any weights that are there already are shared."""
    moved = {id(each): each.to(device) for each in module.buffers()}
    for weight in module.parameters():
        moved[id(weight)] = nn.Parameter(weight.detach().to(device), requires_grad=False)
    return copy.deepcopy(module, moved)


class FrameGenerator(TokenGenerator):
    """A `TokenGenerator` whose prompts are `FramePrompt`s, and which draws a `Frame` in each step.

    Each sequence's next input waits on the device, so no step needs anything from the one before.
    """

    backbone: FrameBackbone

    def __init__(
        self,
        model: Any,
        prompt_format: PromptFormat,
        sampling: Sampling,
        device: torch.device,
        *,
        half: bool = True,
        cache_tokens: int = CACHE_TOKENS,
    ) -> None:
        self._ids_on_device = torch.tensor(prompt_format.writable, device=device)
        is_end = torch.isin(self._ids_on_device, torch.tensor(prompt_format.ends, device=device))
        self._banned_by_rule = torch.stack([is_end, torch.zeros_like(is_end)])
        self._draws_a_step = prompt_format.vocabulary.codebooks
        self._served_later = Sampling(**model.config.later_sampling)
        with on_device(device), torch.no_grad():
            self.backbone = FrameBackbone(model, prompt_format, device, half, cache_tokens)
        seats = MAX_RUNNING_SEQUENCES + 1
        self._next_inputs = torch.zeros(seats, model.config.hidden_size, device=device)
        self._set_up_queue(prompt_format, sampling)

    @property
    def _table_columns(self) -> int:
        return _UNIFORM + self._draws_a_step

    @torch.no_grad()
    def _step(self, starting: list[Generation]) -> None:
        if starting:
            with on_device(self.backbone.device):
                self._feed_prompts(starting)
        self._take_steps(1)

    @torch.no_grad()
    def _step_ahead(self, steps: int) -> None:
        self._take_steps(steps)

    def _feed_prompts(self, starting: Sequence[Generation]) -> None:
        """Fill the cache with each prompt, but for its last position, which is its next input."""
        device, states = self.backbone.device, [self._running[each] for each in starting]
        prompts: list[Any] = [each.prompt for each in starting]
        x = self.backbone.embed(FrameInputs.of(prompts, (), device))
        lengths = np.array([len(prompt) for prompt in prompts])
        lasts = lengths.cumsum() - 1
        self._next_inputs[[state.seat for state in states]] = x[lasts.tolist()]
        positions = np.concatenate([np.arange(length - 1) for length in lengths])
        slots = positions + np.repeat([state.first_slot for state in states], lengths - 1)
        rows = np.delete(np.arange(len(x)), lasts)
        fed = torch.from_numpy(np.stack([rows, positions, slots])).to(device)
        layout = self.backbone.layout(fed[1], fed[2], (lengths - 1).tolist())
        self.backbone.hidden_states(x[fed[0]], layout)

    def _take_steps(self, steps: int) -> None:
        """A sequence that ends on the way goes on within its own slots, to no effect."""
        generations = list(self._running)
        tables = np.zeros((steps, len(generations), self._table_columns))
        generation: Any
        for table, generation in zip(tables.swapaxes(0, 1), generations, strict=True):
            state = self._running[generation]
            frames = len(generation.ids) + np.arange(steps)
            table[:, _POSITION] = positions = len(generation.prompt) - 1 + frames
            table[:, _SLOT] = state.first_slot + positions
            table[:, _SEAT] = state.seat
            table[:, _MAY_END] = frames >= generation.min_tokens
            table[:, _TEXT] = generation.prompt.text_with(frames)
            table[:, _UNIFORM:] = state.uniform[frames]
        with on_device(self.backbone.device):
            on_device_tables = torch.from_numpy(tables).to(self.backbone.device)
            drawn = [self._run_step(each, (), len(each)).clone() for each in on_device_tables]
            frames_drawn = torch.stack(drawn, dim=1).tolist()
        for generation, own in zip(generations, frames_drawn, strict=True):
            self._record_frames(generation, own)

    def _feed_and_draw(
        self, table: Tensor, prompt_lengths: Sequence[int], sequences: int
    ) -> Tensor:
        integers = table[:, :_UNIFORM].T.to(torch.long, memory_format=torch.contiguous_format)
        positions, slots, seats, may_end, text = integers
        sampling, uniform = self._sampling, table[:, _UNIFORM:]
        layout = self.backbone.layout(positions, slots)
        states = self.backbone.hidden_states(self._next_inputs[seats], layout)
        logits = self.backbone.logits(states)
        if self._has_been_fed is not None:
            is_repeat = self._has_been_fed[seats, :-1]
            logits = penalise_repeats(logits, is_repeat, sampling.repetition_penalty)
        logits.masked_fill_(self._banned_by_rule[may_end], -torch.inf)
        columns = _draw(logits, uniform[:, 0], sampling)
        if self._has_been_fed is not None:
            self._has_been_fed[seats, columns] = torch.ones_like(seats, dtype=torch.bool)

        later = sampling if sampling.whole_frames else self._served_later
        codes = self.backbone.complete_frames(
            states, self._ids_on_device[columns], lambda own, n: _draw(own, uniform[:, n], later)
        )
        self._next_inputs[seats] = self.backbone.embed_frames(codes, text)
        return torch.where(columns[:, None] == FAILED_DRAW, FAILED_DRAW, codes)

    def _record_frames(self, generation: Generation, frames: list[list[int]]) -> None:
        """Add the frames to the sequence, up to the draw that ends it."""
        ids: list[int] = []
        for codes in frames:
            generation.failed = FAILED_DRAW in codes
            if not generation.failed:
                ids.append(codes[0] if codes[0] in self._end_ids else Frame.of(codes))
            if generation.failed or codes[0] in self._end_ids:
                break
        generation.extend(ids)
        self._end_if_over(generation)


def generator_class(model: Any) -> type[TokenGenerator]:
    return FrameGenerator if writes_frames(model) else TokenGenerator
