"""The policy's log-probabilities, with no work on padding or on tokens that it cannot write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from reward_server.runtime import memory_limit
from training.generation.architecture import Architecture, why_not_fast
from training.generation.transformers_backbone import as_served
from training.generation.weights import LayerWeights, head_weights
from training.policy.frames import (
    Frame,
    FrameInputs,
    predictor_inputs,
    trains_predictor,
    writes_frames,
)
from training.policy.model import MASKED
from training.update import ops
from training.update.micro_batches import PassMemory
from training.update.passes import repeats_row_before

HEAD_ROW_MULTIPLE = 64  # Matrix products are several times slower at sizes that are not round.
RECOMPUTING_SHARE = 1 / 8  # of the device's memory, which a pass's copy of the weights may take
SOFTMAX_BYTES = 20  # for each logit
TRANSFORMERS_BYTES_A_CHANNEL = 136  # in each layer of Qwen2.5, whose feed-forward ones are wide
LATER_CODES_WEIGHT = 0.3  # in the supervised loss of a frame, as Qwen3-TTS's makers have it
_FIRST_NUMBER = 1 << 20  # of those that stand for positions. It is above every tokenizer's ids.

Cells = tuple[Tensor, ...]  # the rows and the columns of some of the completions' tokens


class TokenScores(NamedTuple):
    """A value for each completion token, as [rollouts, longest]. Padding has zeros."""

    log_probs: Tensor
    entropies: Tensor  # of the distribution that the token was drawn from


class _Sharing(NamedTuple):
    """Which tokens are computed, when rows that follow each other have the same prompt."""

    computed: Tensor  # their places among all the rows' tokens
    sources: Tensor  # for each of all the tokens, the computed one that stands for it

    @classmethod
    def of(cls, ids: Tensor, fed: Tensor, completion_length: int) -> _Sharing:
        prompts = slice(None, -completion_length)
        is_computed = fed.clone()
        is_computed[:, prompts] &= ~repeats_row_before(ids[:, prompts], fed[:, prompts])[:, None]
        numbers = is_computed.flatten().cumsum(0).view_as(fed) * is_computed - 1
        return cls(is_computed[fed].nonzero()[:, 0], numbers.cummax(dim=0).values[fed])

    @classmethod
    def none(cls, fed: Tensor) -> _Sharing:
        every = torch.arange(fed.numel(), device=fed.device)
        return cls(every, every)

    def attend(self, qkv: Tensor, attend_rows: Callable[[Tensor], Tensor]) -> Tensor:
        """Attention alone sees each row whole. It is a small part of the work."""
        if len(self.computed) == len(self.sources):
            return attend_rows(qkv)
        return attend_rows(qkv.index_select(0, self.sources)).index_select(0, self.computed)


class PolicyForward:
    """Scores completions with a softmax over the legal ids alone, as `TokenGenerator` draws them.

    `legal` lists those ids for each place in a frame. Matrix products take `dtype`, and the softmax
    is in fp32. `of` chooses the subclass that suits a model.
    """

    is_packed: ClassVar[bool]  # whether it spends nothing on padding

    def __init__(
        self, model: Any, legal: Sequence[Sequence[int]], temperature: float, dtype: torch.dtype
    ) -> None:
        self._model = model
        self._legal = [torch.tensor(sorted(ids), device=model.device) for ids in legal]
        self._temperature = temperature
        self._dtype = dtype

    @staticmethod
    def of(
        model: Any, legal: Sequence[Sequence[int]], temperature: float, dtype: torch.dtype
    ) -> PolicyForward:
        packed = FrameForward if writes_frames(model) else PackedForward
        kind = TransformersForward if why_not_fast(model.config) else packed
        return kind(model, legal, temperature, dtype)

    def numbered(
        self, prompts: Sequence[Any], completions: Sequence[Any], stop: int
    ) -> tuple[Sequence[list[int]], Sequence[list[int]]]:
        """Return the ids to score these rows by, until the next call. `stop` is the trainer's."""
        return prompts, completions

    def __call__(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, length: int
    ) -> TokenScores:
        """Score the last `length` columns of a padded batch [rollouts, columns].

        `model` is the one that this was made for, or another like it, such as its reference.
        """
        real, frame = attention_mask.bool(), len(self._legal)
        places = torch.arange(length, device=real.device) % frame
        cells = [(real[:, -length:] & (places == n)).nonzero(as_tuple=True) for n in range(frame)]
        chosen = [
            _index_of(input_ids[:, -length:][at], ids)
            for at, ids in zip(cells, self._legal, strict=True)
        ]

        log_probs = entropies = torch.zeros(len(real), length, device=real.device)
        with torch.autocast(real.device.type, enabled=False):
            logits = self._logits(model, input_ids, real, length, cells)
            for at, columns, own_logits in zip(cells, chosen, logits, strict=True):
                log_softmax = (own_logits / self._temperature).log_softmax(dim=1)
                log_probs = log_probs.index_put(at, log_softmax.gather(1, columns[:, None])[:, 0])
                entropies = entropies.index_put(at, -(log_softmax.exp() * log_softmax).sum(dim=1))
        return TokenScores(log_probs, entropies)

    def cross_entropy(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, targets: Tensor
    ) -> Tensor:
        """Return each row's summed loss on `targets`, which stand for the batch's last columns.

        A target need not be the token in its column, and a negative one is left out.
        """
        has_target, frame = targets >= 0, len(self._legal)
        places = (has_target.cumsum(dim=1) - 1) % frame
        cells = [(has_target & (places == n)).nonzero(as_tuple=True) for n in range(frame)]
        chosen = [_index_of(targets[at], ids) for at, ids in zip(cells, self._legal, strict=True)]
        losses = torch.zeros(targets.shape, device=targets.device)
        with torch.autocast(targets.device.type, enabled=False):
            logits = self._logits(model, input_ids, attention_mask.bool(), targets.shape[1], cells)
            for at, columns, own_logits in zip(cells, chosen, logits, strict=True):
                losses = losses.index_put(
                    at, F.cross_entropy(own_logits, columns, reduction="none")
                )
        return losses.sum(dim=1)

    def memory(self) -> PassMemory:
        raise NotImplementedError

    def _logits(
        self, model: Any, ids: Tensor, real: Tensor, length: int, cells: list[Cells]
    ) -> Iterator[Tensor]:
        """Yield fp32 logits for each place, [its cells, its legal ids and any masked columns]."""
        raise NotImplementedError


class TransformersForward(PolicyForward):
    """Runs any causal language model on its own code."""

    is_packed = False

    def memory(self) -> PassMemory:
        return transformers_memory(self._model)

    def _logits(
        self, model: Any, ids: Tensor, real: Tensor, length: int, cells: list[Cells]
    ) -> Iterator[Tensor]:
        """Padding is moved to the right, where no model can be disturbed by it."""
        order = (~real).argsort(dim=1, stable=True)[:, : int(real.sum(dim=1).max()) - 1]
        prompt_lengths = real[:, :-length].sum(dim=1)
        with as_served(model, self._dtype) as network:
            logits = network(input_ids=ids.gather(1, order), use_cache=False).logits
        by_place = logits[..., torch.cat(self._legal)].split(list(map(len, self._legal)), dim=2)
        for (rows, columns), own in zip(cells, by_place, strict=True):
            yield own[rows, prompt_lengths[rows] + columns - 1].float()


class PackedForward(PolicyForward):
    """Runs a Llama or a Qwen, with or without LoRA, on its own weights.

    The residual stream stays in fp32. A prompt that several adjacent rows have is computed once.
    If the model is large for its device, the backward pass computes each layer again.
    """

    is_packed = True

    @cached_property
    def recomputes(self) -> bool:
        return self._weight_bytes > RECOMPUTING_SHARE * memory_limit(self._model.device)

    def memory(self) -> PassMemory:
        config, width = self._model.config, self._model.config.hidden_size
        in_fp32 = 2 * width  # the residual stream, at each of a layer's norms
        attended = config.num_attention_heads * self._architecture.head_width
        qkv = attended + 2 * config.num_key_value_heads * self._architecture.head_width
        if config.model_type.endswith("qwen3"):  # They are kept from before their norm, too.
            qkv *= 2
        in_dtype = 2 * width + qkv + 2 * attended + 2 * config.intermediate_size
        if self._dtype != torch.bfloat16:  # The others take the plain operations, which keep more.
            in_dtype *= 2
        layers, layer = config.num_hidden_layers, 4 * in_fp32 + self._dtype.itemsize * in_dtype
        softmax = SOFTMAX_BYTES * max(map(len, self._legal))
        if not self.recomputes:
            return PassMemory(layers * layer + softmax, self._weight_bytes)
        # Each layer keeps only its input. One at a time is whole, with its gradients.
        inputs = layers * width * (4 + self._dtype.itemsize)
        return PassMemory(inputs + 2 * layer + softmax, 8 * self._weight_bytes // layers)

    @cached_property
    def _weight_bytes(self) -> int:
        return self._dtype.itemsize * sum(weight.numel() for weight in self._model.parameters())

    @cached_property
    def _architecture(self) -> Architecture:
        return Architecture.of(self._model, self._model.device)

    def _logits(
        self, model: Any, ids: Tensor, real: Tensor, length: int, cells: list[Cells]
    ) -> Iterator[Tensor]:
        hidden, predicting = self._predicting_states(model, ids, real, length)
        return self._head_logits(model, [hidden.index_select(0, predicting[at]) for at in cells])

    def _predicting_states(
        self, model: Any, ids: Tensor, real: Tensor, length: int
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states, and for each completion's token the one that predicts it."""
        # Each token is predicted at the one before it. A row's last token predicts nothing.
        fed = real & F.pad(real[:, 1:], (0, 1))
        sharing = _Sharing.of(ids, fed, length)
        predicting = torch.zeros_like(ids).masked_scatter(fed, sharing.sources)[:, -length - 1 :]
        x = self._embed(model, ids[fed][sharing.computed])
        return self._hidden_states(model, x, fed, sharing), predicting

    def _embed(self, model: Any, ids: Tensor) -> Tensor:
        return model.get_decoder().embed_tokens(ids).float()

    def _head_logits(self, model: Any, states: Sequence[Tensor]) -> Iterator[Tensor]:
        sizes = list(map(len, self._legal))
        weights, biases = (
            each.split(sizes) for each in head_weights(model, torch.cat(self._legal))
        )
        for hidden, weight, bias in zip(states, weights, biases, strict=True):
            spare = -len(weight) % HEAD_ROW_MULTIPLE
            rounded = F.pad(weight.to(self._dtype), (0, 0, 0, spare))
            logits = F.linear(hidden, rounded)
            yield logits + F.pad(bias, (0, spare), value=MASKED)

    def _hidden_states(self, model: Any, x: Tensor, mask: Tensor, sharing: _Sharing) -> Tensor:
        decoder = model.get_decoder()
        sequences = ops.PackedSequences.from_mask(mask, self._architecture)
        run_layer: Callable[..., Any] = partial(self._run_layer, sequences, sharing)
        if self.recomputes and torch.is_grad_enabled():
            run_layer = partial(
                checkpoint, run_layer, use_reentrant=False, preserve_rng_state=False
            )
        # Each update is added to `x` by the operation that normalises for the next layer.
        update = None
        for module in decoder.layers:
            x, update = run_layer(module, x, update)
        return self._add_and_normalise(x, update, decoder.norm.weight.float())[1]

    def _run_layer(
        self,
        sequences: ops.PackedSequences,
        sharing: _Sharing,
        module: Any,
        x: Tensor,
        update: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        layer = LayerWeights.of(module, self._dtype)
        x, normed = self._add_and_normalise(x, update, layer.attention_gain)
        qkv = F.linear(normed, layer.qkv, layer.qkv_bias)
        attended = sharing.attend(
            qkv, lambda rows: ops.attend(rows, layer.head_gains, sequences, self._architecture)
        )
        update = F.linear(attended, layer.project, layer.project_bias)
        x, normed = self._add_and_normalise(x, update, layer.feed_forward_gain)
        return x, ops.swiglu_and_contract(F.linear(normed, layer.expand), layer.contract)

    def _add_and_normalise(
        self, x: Tensor, update: Tensor | None, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        return ops.add_and_normalise(x, update, gain, self._architecture.epsilon, self._dtype)


class FrameForward(PackedForward):
    """A token's log-probability is its first code's or, if the predictor is trained, its frame's.

    The ids that it takes are those that `numbered` last gave out.
    """

    _inputs: FrameInputs
    _stop_position: int

    def numbered(
        self, prompts: Sequence[Any], completions: Sequence[Sequence[int]], stop: int
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Keep what each position holds, and number it. The rows of a prompt share its numbers."""
        distinct = {id(prompt): prompt for prompt in prompts}
        pairs = list(zip(prompts, completions, strict=True))
        # Whatever is not numbered, which is a stop or padding, stands for this stop.
        with_stop = [(prompts[0], [int(self._legal[0][-1])]), *pairs]
        inputs = FrameInputs.of(list(distinct.values()), with_stop, self._model.device)
        in_prompts = sum(map(len, distinct.values()))
        self._inputs, self._stop_position = inputs, in_prompts

        numbers = iter(range(_FIRST_NUMBER, _FIRST_NUMBER + len(inputs.text)))
        by_prompt = {key: [next(numbers) for _ in prompt] for key, prompt in distinct.items()}
        next(numbers)
        numbered = [
            [n if isinstance(id_, Frame) else stop for id_, n in zip(ids, numbers, strict=False)]
            for ids in completions
        ]
        return [by_prompt[id(prompt)] for prompt in prompts], numbered

    def __call__(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, length: int
    ) -> TokenScores:
        first, later = self._scores(model, input_ids, attention_mask.bool(), length)
        return TokenScores(first[0] + later[0], first[1] + later[1])

    def cross_entropy(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, targets: Tensor
    ) -> Tensor:
        """Every token is its own target. The mean loss of its later codes is weighed and added."""
        first, later = self._scores(model, input_ids, attention_mask.bool(), targets.shape[1])
        weight = LATER_CODES_WEIGHT / (model.predictor.codebooks - 1)
        return -(first[0] + weight * later[0]).sum(dim=1)

    def memory(self) -> PassMemory:
        own = super().memory()
        if self._predictor is None:
            return own
        codebooks = self._model.predictor.codebooks
        return own._replace(
            each_token=own.each_token + codebooks * self._predictor.memory().each_token
        )

    @cached_property
    def _predictor(self) -> PackedForward | None:
        predictor = self._model.predictor
        if not trains_predictor(self._model):
            return None
        codes = range(predictor.lm_head.out_features // (predictor.codebooks - 1))
        return PackedForward(predictor, [codes], self._temperature, self._dtype)

    def _scores(self, model: Any, ids: Tensor, real: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Return the scores of the first codes, and the sums of the later ones'.

        Each is [2, rollouts, longest]: the log-probabilities, and then the entropies.
        """
        rows, columns = real[:, -length:].nonzero(as_tuple=True)
        codes = self._inputs.codes[self._positions(ids[:, -length:][rows, columns])]
        first = later = torch.zeros(len(real), length, 2, device=real.device)
        with torch.autocast(real.device.type, enabled=False):
            hidden, predicting = self._predicting_states(model, ids, real, length)
            states = hidden.index_select(0, predicting[rows, columns])
            (logits,) = self._head_logits(model, [states])
            chosen = torch.searchsorted(self._legal[0], codes[:, 0].contiguous())
            first = first.index_put((rows, columns), self._chosen_and_entropy(logits, chosen))
            (frames,) = (codes[:, 1] >= 0).nonzero(as_tuple=True)
            if self._predictor is not None and len(frames):
                scores = self._later_scores(model, states[frames], codes[frames])
                later = later.index_put((rows[frames], columns[frames]), scores)
        return first.permute(2, 0, 1), later.permute(2, 0, 1)

    def _later_scores(self, model: Any, states: Tensor, codes: Tensor) -> Tensor:
        """Each frame is a short sequence for the predictor, from the state that began it."""
        assert self._predictor is not None
        predictor, x = model.predictor, predictor_inputs(model, states, codes)
        with torch.autocast(x.device.type, self._dtype, enabled=self._dtype != torch.float32):
            x = predictor.narrow(x)
        mask = torch.ones_like(codes, dtype=torch.bool)
        hidden = self._predictor._hidden_states(
            predictor, x.flatten(0, 1).float(), mask, _Sharing.none(mask)
        )
        by_place = hidden.unflatten(0, codes.shape)[:, 1:].transpose(0, 1)
        heads = predictor.lm_head.weight.to(self._dtype).unflatten(0, (len(by_place), -1))
        return self._chosen_and_entropy((by_place @ heads.mT).float(), codes[:, 1:].T).sum(0)

    def _chosen_and_entropy(self, logits: Tensor, chosen: Tensor) -> Tensor:
        log_softmax = F.log_softmax(logits / self._temperature, dim=-1)
        entropies = -(log_softmax.exp() * log_softmax).sum(-1, keepdim=True)
        return torch.cat([log_softmax.gather(-1, chosen[..., None]), entropies], dim=-1)

    def _positions(self, ids: Tensor) -> Tensor:
        return torch.where(ids < _FIRST_NUMBER, self._stop_position, ids - _FIRST_NUMBER)

    def _embed(self, model: Any, ids: Tensor) -> Tensor:
        tables = model.get_decoder().embed_tokens.weight, model.predictor.embed_tokens.weight
        return self._inputs.at(self._positions(ids)).embedded(model.text, *tables)


def transformers_memory(model: Any) -> PassMemory:
    """Estimate it for a usual transformer on its own code, whose softmax is over every token."""
    config = model.config.get_text_config()
    weights = sum(weight.numel() for weight in model.parameters())
    layers = config.num_hidden_layers * config.hidden_size * TRANSFORMERS_BYTES_A_CHANNEL
    return PassMemory(layers + SOFTMAX_BYTES * config.vocab_size, 2 * weights)


def _index_of(ids: Tensor, legal: Tensor) -> Tensor:
    indices = torch.searchsorted(legal, ids).clamp(max=len(legal) - 1)
    if not torch.equal(legal[indices], ids):
        raise ValueError("A completion holds a token that the policy cannot write.")
    return indices
