"""Continuous batching: sequences join and leave between steps, each of which adds a token."""

from __future__ import annotations

import copy
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reward_server.errors import InputError, SpeechGrpoError
from reward_server.runtime import on_device
from training.generation.architecture import why_not_fast
from training.generation.backbone import PolicyBackbone
from training.generation.draws import FAILED_DRAW, penalise_repeats, sample
from training.generation.transformers_backbone import TransformersBackbone
from training.policy.prompt_format import PromptFormat
from training.policy.sampling import Sampling

logger = logging.getLogger(__name__)

CACHE_TOKENS = 65536  # 0.75 GiB for a 0.5B policy
MAX_RUNNING_SEQUENCES = 256
PROMPT_TOKENS_PER_STEP = 8192  # a step admits no further prompt once it has this many
GRAPH_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)  # one CUDA graph for each size of step
STEPS_AHEAD = 32  # the most that a GPU takes before the host reads what they drew
NOT_NUMBERS = "The policy's logits are not numbers. Its weights may have diverged."

# A step's input is one table, so that it takes one copy to the device. It is in float64, which
# holds the integers exactly. Its first columns have a row for each token that is fed:
_ID = 0
_POSITION = 1  # in its sequence
_SLOT = 2  # in the cache
_SEAT = 3  # its sequence's number among those that run
# The others have a row for each sequence, and say how to draw its next token:
_LAST_FED = 4  # the row of the token whose logits are drawn from
_RULE = 5  # twice its place in a frame, plus 1 if it may end
_UNIFORM = 6  # two random numbers
_RECENT = 8  # its last draws, oldest first, which take all the remaining columns


@dataclass(eq=False)
class Generation:
    """One sequence to generate, and its result so far. Ids are the tokenizer's.

    What is drawn depends on the seed, and not on the batch.
    """

    prompt: Sequence[int]
    seed: int | Sequence[int]
    max_tokens: int
    min_tokens: int = 0  # before an end token may be drawn
    ids: list[int] = field(default_factory=list)  # with the end token, if one was drawn
    done: bool = False
    failed: bool = False  # its logits were not numbers

    @property
    def cache_slots(self) -> int:
        """The room that it takes in the cache."""
        return len(self.prompt) + self.max_tokens

    def extend(self, ids: list[int]) -> None:
        self.ids += ids


@dataclass
class _SequenceState:
    """What the generator keeps for a sequence while it runs."""

    seat: int  # from 1, since a graph's spare rows have 0
    first_slot: int
    slots: int
    uniform: np.ndarray  # [max_tokens, draws a step]: the random numbers
    recent: deque[int]  # its last draws, as columns of the logits


class _StepGraph(NamedTuple):
    """A captured step, with the table that it reads and the draws that it writes."""

    graph: torch.cuda.CUDAGraph
    table: Tensor
    drawn: Tensor


class TokenGenerator:
    """Generates speech tokens from a policy, for many sequences at once.

    Call `run` for a fixed set of sequences, or `add` and `step` when they arrive over time. A
    sequence waits until the cache has room for its prompt and all of its `max_tokens`.
    """

    _draws_a_step = 2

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
        writable = prompt_format.writable  # The logits have a column for each of these ids.
        self._ids_on_device = torch.tensor(writable, dtype=torch.float64, device=device)
        self._frame = len(prompt_format.legal)
        self._banned_by_rule = _banned_columns(prompt_format).to(device)
        # An id that the policy cannot write has a spare column, after the others.
        self._column_by_id = torch.full(
            (len(model.get_input_embeddings().weight),), -1, device=device
        )
        self._column_by_id[self._ids_on_device.long()] = torch.arange(len(writable), device=device)
        kind = _backbone_class(why_not_fast(model.config))
        with on_device(device), torch.no_grad():
            self.backbone = kind(model, writable, device, half, cache_tokens)
        self._set_up_queue(prompt_format, sampling)

    def _set_up_queue(self, prompt_format: PromptFormat, sampling: Sampling) -> None:
        """Finish making a generator that has its backbone, and all else that its steps read."""
        self._id_by_column = np.array(prompt_format.writable)
        self._end_ids = set(prompt_format.ends)
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, _SequenceState] = {}
        self._cache_tokens = self.backbone.cache_tokens
        self._steps_ahead = STEPS_AHEAD if self.backbone.fused else 0
        self._use(sampling)

    def with_sampling(self, sampling: Sampling) -> TokenGenerator:
        """Return a generator on the same weights and cache. Only one of them may be busy."""
        generator = copy.copy(self)
        generator._waiting, generator._running = deque(), {}
        generator._use(sampling)
        return generator

    @property
    def busy(self) -> bool:
        """Whether any sequence is waiting or running."""
        return bool(self._waiting or self._running)

    def add(self, generation: Generation) -> None:
        """Queue a sequence. It is an `InputError` if the cache could never hold it."""
        if (positions := self.backbone.longest_sequence) is not None:
            if len(generation.prompt) >= positions:
                raise InputError(
                    f"A prompt has {len(generation.prompt)} tokens, which leaves none of the "
                    f"policy's {positions} positions for speech. Give a shorter text."
                )
            generation.max_tokens = min(generation.max_tokens, positions - len(generation.prompt))
        if generation.cache_slots >= self._cache_tokens:
            raise InputError(
                f"A prompt and its speech could take {generation.cache_slots} tokens. The limit is "
                f"{self._cache_tokens - 1}."
            )
        self._waiting.append(generation)

    def drop(self, generation: Generation) -> None:
        """Forget a sequence, whether it is running, waiting or finished."""
        if generation in self._running:
            del self._running[generation]
        elif generation in self._waiting:
            self._waiting.remove(generation)

    def run(self, generations: Sequence[Generation]) -> list[list[int]]:
        """Generate every sequence to its end, and return their ids."""
        try:
            for generation in generations:
                self.add(generation)
            while self.busy:
                self.step(STEPS_AHEAD)
        finally:
            for generation in generations:
                self.drop(generation)
        if any(generation.failed for generation in generations):
            raise SpeechGrpoError(NOT_NUMBERS)
        return [generation.ids for generation in generations]

    def step(self, most: int = 1) -> None:
        """Start the waiting sequences that fit, and draw a token for each running sequence.

        If none starts, a GPU draws up to `most` tokens for each, which is quicker.
        """
        if not self.busy:
            return
        starting = self._admit()
        room = min(each.max_tokens - len(each.ids) for each in self._running)
        steps = min(most, self._steps_ahead, room)
        if starting or steps <= 1:
            self._step(starting)
        else:
            self._step_ahead(steps)

    @torch.no_grad()
    def _step(self, starting: list[Generation]) -> None:
        continuing = list(self._running)[: len(self._running) - len(starting)]
        generations = starting + continuing  # the backbone takes whole prompts first
        prompt_lengths = [len(generation.prompt) for generation in starting]
        device = self.backbone.device
        with on_device(device):
            table = torch.from_numpy(self._step_table(generations)).to(device)
            drawn = self._run_step(table, prompt_lengths, len(generations))
        self._record_draws(generations, drawn[:, None])

    @torch.no_grad()
    def _step_ahead(self, steps: int) -> None:
        """Take several steps without waiting for any, by passing each draw on within the device.

        A sequence that ends on the way goes on within its own slots, and the rest is thrown away.
        """
        generations = list(self._running)
        device = self.backbone.device
        with on_device(device):
            tables = torch.from_numpy(self._tables_ahead(generations, steps)).to(device)
            drawn = tables.new_empty(steps, len(generations), dtype=torch.long)
            for step, table in enumerate(tables):
                if step > 0:
                    torch.take(self._ids_on_device, drawn[step - 1], out=table[:, _ID])
                if step > 0 and self._sampling.repetition_aware:
                    table[:, _RECENT:-1] = tables[step - 1, :, _RECENT + 1 :]
                    table[:, -1] = drawn[step - 1]
                drawn[step] = self._run_step(table, (), len(generations))
        self._record_draws(generations, drawn.T)

    def _tables_ahead(self, generations: Sequence[Generation], steps: int) -> np.ndarray:
        """Build the inputs of the next steps, but for the columns that depend on their draws."""
        tables = np.repeat(self._step_table(generations)[None], steps, axis=0)
        ahead = np.arange(steps)[:, None]
        tables[:, :, _POSITION] += ahead
        tables[:, :, _SLOT] += ahead
        generated, min_tokens = np.array([(len(g.ids), g.min_tokens) for g in generations]).T
        tables[:, :, _RULE] = self._rule(generated + ahead, min_tokens)
        uniform = [self._running[each].uniform[len(each.ids) :][:steps] for each in generations]
        tables[:, :, _UNIFORM:_RECENT] = np.stack(uniform, axis=1)
        return tables

    def _rule(self, generated: Any, min_tokens: Any) -> Any:
        return 2 * (generated % self._frame) + (generated >= min_tokens)

    def _admit(self) -> list[Generation]:
        """Move sequences from waiting to running, in order, and return those that moved."""
        starting: list[Generation] = []
        prompt_budget = PROMPT_TOKENS_PER_STEP
        taken = {state.seat for state in self._running.values()}
        free_seats = (number for number in itertools.count(1) if number not in taken)
        while self._waiting and prompt_budget > 0 and len(self._running) < MAX_RUNNING_SEQUENCES:
            slots = self._waiting[0].cache_slots
            first_slot = _first_free_slot(self._running.values(), slots)
            if first_slot + slots > self._cache_tokens:
                break
            generation = self._waiting.popleft()
            shape = generation.max_tokens, self._draws_a_step
            uniform = np.random.default_rng(generation.seed).random(shape)
            window = self._sampling.repetition_window
            recent = deque([-1] * window, maxlen=window)  # -1 is no column
            seat = next(free_seats)
            self._running[generation] = _SequenceState(seat, first_slot, slots, uniform, recent)
            if self._has_been_fed is not None:
                self._has_been_fed[seat] = False
            starting.append(generation)
            prompt_budget -= len(generation.prompt)
        return starting

    def _step_table(self, generations: Sequence[Generation]) -> np.ndarray:
        """Build a step's input. A new sequence feeds its prompt, and any other its last token."""
        fed = []
        draws = []
        for generation in generations:
            state = self._running[generation]
            generated = len(generation.ids)
            if generated:
                position = len(generation.prompt) + generated - 1
                fed.append((generation.ids[-1], position, state.first_slot + position, state.seat))
            else:
                for position, id_ in enumerate(generation.prompt):
                    fed.append((id_, position, state.first_slot + position, state.seat))
            rule = self._rule(generated, generation.min_tokens)
            draws.append((len(fed) - 1, rule, *state.uniform[generated].tolist(), *state.recent))
        table = np.zeros((len(fed), self._table_columns))
        table[:, :_LAST_FED] = fed
        table[: len(draws), _LAST_FED:] = draws
        return table

    def _run_step(self, table: Tensor, prompt_lengths: Sequence[int], sequences: int) -> Tensor:
        """Return the column drawn for each sequence, on the smallest graph that fits, if any.

        The next step may overwrite the result.
        """
        for size, captured in self._graphs.items():
            if len(table) <= size:
                captured.table[: len(table)] = table
                captured.table[len(table) :] = 0  # These write to slot 0, which no sequence has.
                captured.graph.replay()
                return captured.drawn[:sequences]
        return self._feed_and_draw(table, prompt_lengths, sequences)

    def _feed_and_draw(
        self, table: Tensor, prompt_lengths: Sequence[int], sequences: int
    ) -> Tensor:
        """Do all of a step's work on the device. The kernels do not need `prompt_lengths`."""
        integers = table.T.to(torch.long, memory_format=torch.contiguous_format)
        ids, positions, slots, seats = integers[:_LAST_FED]
        draws = integers.T[:sequences]
        logits = self.backbone(ids, positions, slots, prompt_lengths, draws[:, _LAST_FED])
        if self._has_been_fed is not None:
            columns = self._column_by_id[ids]
            self._has_been_fed[seats, columns] = torch.ones_like(seats, dtype=torch.bool)
            is_repeat = self._has_been_fed[seats[draws[:, _LAST_FED]], :-1]
            logits = penalise_repeats(logits, is_repeat, self._sampling.repetition_penalty)
        logits.masked_fill_(self._banned_by_rule.index_select(0, draws[:, _RULE]), -torch.inf)
        uniform = table[:sequences, _UNIFORM:_RECENT]
        return sample(logits, uniform, draws[:, _RECENT:], self._sampling)

    def _record_draws(self, generations: Sequence[Generation], drawn: Tensor) -> None:
        """Add its row of `drawn` [sequences, steps] to each, up to the draw that ends it."""
        columns = drawn.cpu().numpy()
        ids = self._id_by_column[columns]
        is_last = np.isin(ids, list(self._end_ids)) | (columns == FAILED_DRAW)
        is_last[:, -1] = True
        rows = zip(generations, columns.tolist(), ids.tolist(), is_last.argmax(1), strict=True)
        for generation, own_columns, own_ids, last in rows:
            generation.failed = own_columns[last] == FAILED_DRAW
            generation.extend(own_ids[: last if generation.failed else last + 1])
            self._running[generation].recent.extend(own_columns)
            self._end_if_over(generation)

    def _end_if_over(self, generation: Generation) -> None:
        is_full = len(generation.ids) >= generation.max_tokens
        if generation.failed or is_full or generation.ids[-1] in self._end_ids:
            generation.done = True
            del self._running[generation]

    @property
    def _table_columns(self) -> int:
        return _RECENT + self._sampling.repetition_window

    def _use(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._has_been_fed: Tensor | None = None  # by seat and column
        if sampling.repetition_penalty != 1:
            shape = MAX_RUNNING_SEQUENCES + 1, len(self._id_by_column) + 1
            self._has_been_fed = torch.zeros(shape, dtype=torch.bool, device=self.backbone.device)
        self._graphs: dict[int, _StepGraph] = {}  # by size, smallest first
        if self.backbone.fused:
            with on_device(self.backbone.device), torch.no_grad():
                self._capture_graphs()

    def _capture_graphs(self) -> None:
        device = self.backbone.device
        pool = torch.cuda.graph_pool_handle()
        graphs = {}
        for size in reversed(GRAPH_TOKENS):  # largest first, so that the others reuse its memory
            table = torch.zeros(size, self._table_columns, dtype=torch.float64, device=device)
            self._feed_and_draw(table, (), size)  # compiles what has not run yet
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                drawn = self._feed_and_draw(table, (), size)
            graphs[size] = _StepGraph(graph, table, drawn)
        self._graphs = dict(sorted(graphs.items()))


@cache  # so that the reason is given once
def _backbone_class(reason: str | None) -> type[PolicyBackbone | TransformersBackbone]:
    if reason is None:
        return PolicyBackbone
    logger.warning("The policy runs through transformers, which is slower, since %s.", reason)
    return TransformersBackbone


def _banned_columns(prompt_format: PromptFormat) -> Tensor:
    """Return a mask of what may not be drawn, as [rules, writable ids]."""
    ids = torch.tensor(prompt_format.writable)
    is_end = torch.isin(ids, torch.tensor(prompt_format.ends))
    is_illegal = (~torch.isin(ids, torch.tensor(legal)) for legal in prompt_format.legal)
    return torch.stack([mask for illegal in is_illegal for mask in (illegal | is_end, illegal)])


def _first_free_slot(running: Iterable[_SequenceState], slots: int) -> int:
    """Find the first place for `slots` adjacent slots. They may run past the end of the cache."""
    free = 1  # slot 0 is for a graph's spare rows
    for state in sorted(running, key=lambda state: state.first_slot):
        if state.first_slot - free >= slots:
            break
        free = state.first_slot + state.slots
    return free
