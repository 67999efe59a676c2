"""A policy as a stock model of transformers, which has no bias in its output head.

No exact fold exists, since the last norm leaves no channel constant. Nor is there a direction in
which every hidden state is positive, as a mask needs. So the direction of the residual stream that
the policy uses least is given up, and holds a small constant. After the norm that is positive in
any state, and it carries the mask. A bias that was learnt is fitted by least squares.
"""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Qwen2Config, Qwen2ForCausalLM

from reward_server.corpora import Corpus, Example
from reward_server.errors import InputError
from reward_server.families import Prompt
from training.generation.sampler import PolicySampler, token_limit
from training.policy.frames import writes_frames
from training.policy.model import SpeechQwen2ForCausalLM
from training.policy.policy import Policy
from training.policy.prompt_format import Conditioning
from training.policy.sampling import Sampling
from training.policy.tasks import Task, TaskMaker
from training.runs.trial import ENGLISH_SENTENCES

SENTENCES = 128
MEASURED_SHARE = 4  # One rollout in so many is left out of the fit, and measures it.
KL_LIMIT = 0.05  # in nats a token
_MASKING_BIAS = -20  # A token with a lower one is not meant to be drawn.
_MASKED_LOGIT = -200.0  # at most, on the states that were seen
_CONSTANT_SHARE = 0.01  # of the embeddings' usual size
_RIDGE = 1e-4  # It keeps the fitted weights small, so that half precision does not disturb them.
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


class StockPolicy(NamedTuple):
    """A policy that needs nothing of ours to load."""

    policy: Policy
    kl: float | None  # from the native one, in nats a token. None if they are the same.


class _Speech(NamedTuple):
    ids: Tensor  # [1, tokens]: a prompt and its completion, but for the last token
    length: int  # of the completion

    def states(self, model: Any) -> Tensor:
        return model.get_decoder()(self.ids).last_hidden_state[0, -self.length :]


@torch.no_grad()
def stock_policy(policy: Policy) -> StockPolicy:
    native = policy.model
    if writes_frames(native):
        title = policy.prompt_format.family.title
        raise InputError(f"transformers has no stock model for {title}. Use --format native.")
    if not isinstance(native, SpeechQwen2ForCausalLM):
        return StockPolicy(policy, None)
    speeches = _speeches(policy)
    fitted = [each for row, each in enumerate(speeches) if row % MEASURED_SHARE]
    stock = _without_bias(native)
    _hold_a_constant(stock, _least_used_direction(native, fitted))
    _fold_bias(stock, native.lm_head.bias, torch.cat([each.states(stock) for each in fitted]))
    kls = []
    for speech in speeches[::MEASURED_SHARE]:
        ours, theirs = (
            each.lm_head(speech.states(each)).log_softmax(1) for each in (stock, native)
        )
        kls.append(F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1))
    if not (kl := float(torch.cat(kls).mean())) <= KL_LIMIT:
        raise InputError(
            f"As a stock model, this policy would differ by a KL of {kl:.2g} nats a token, which "
            f"is over the limit of {KL_LIMIT}. Use --format native."
        )
    return StockPolicy(replace(policy, model=stock, leftovers={}), kl)


def _speeches(policy: Policy) -> list[_Speech]:
    """Have the policy speak, from a text alone and then after a clip."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    prompt_format = policy.prompt_format
    policy.model.to(device)
    mandarin = random.Random(0).sample([each.text for each in Corpus("mini:train")], SENTENCES)
    tasks = [TaskMaker(prompt_format)(Example(text)) for text in (*ENGLISH_SENTENCES, *mandarin)]
    sampler = PolicySampler.of(policy, Sampling(), device, half=True)

    def complete(tasks: list[Task]) -> list[list[int]]:
        rate = prompt_format.family.tokens_a_second
        seeds = [(row,) for row in range(len(tasks))]
        return sampler.complete(tasks, seeds, lambda text: token_limit(text, rate))

    completions = complete(tasks)
    cloning = []
    for task, rollout in zip(tasks[1::2], sampler.rollouts(tasks, completions)[::2], strict=True):
        clip = Prompt(torch.tensor(rollout.tokens).long(), torch.zeros(0), torch.zeros(0))
        prompt = prompt_format.prompt_ids(task["text"], Conditioning(clip, rollout.text))
        cloning.append(task | {"prompt": prompt})
    return [
        _Speech(torch.tensor([task["prompt"] + ids[:-1]], device=device), len(ids))
        for task, ids in zip(tasks + cloning, completions + complete(cloning), strict=True)
    ]


def _without_bias(native: Any) -> Any:
    settings = native.config.to_dict()
    for key in ("model_type", "architectures", "mask_only_bias"):
        settings.pop(key, None)
    state = {name: tensor.clone() for name, tensor in native.state_dict().items()}
    del state["lm_head.bias"]
    settings["has_folded_bias"] = True
    config = Qwen2Config(**settings)
    model = Qwen2ForCausalLM.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32
    )
    model.generation_config = native.generation_config
    return model.to(native.device)


def _norms_and_readers(model: Any) -> list[tuple[Any, list[Any]]]:
    pairs = [
        (layer.get_submodule(norm), list(map(layer.get_submodule, readers)))
        for layer in model.model.layers
        for norm, readers in _READERS.items()
    ]
    return [*pairs, (model.model.norm, [model.lm_head])]


def _least_used_direction(model: Any, speeches: list[_Speech]) -> Tensor:
    """Return that in which the residual stream is smallest, over all the places that read it."""
    width = model.config.hidden_size
    moments = torch.zeros(width, width, dtype=torch.float64, device=model.device)

    def add(_: Any, inputs: tuple[Tensor]) -> None:
        units = F.normalize(inputs[0][0], dim=1)
        moments.add_(units.T @ units)

    hooks = [norm.register_forward_pre_hook(add) for norm, _ in _norms_and_readers(model)]
    for speech in speeches:
        speech.states(model)
    for hook in hooks:
        hook.remove()
    return torch.linalg.eigh(moments).eigenvectors[:, 0].float()


def _hold_a_constant(model: Any, direction: Tensor) -> None:
    """Reflect the residual stream so that `direction` is channel 0, which no layer then writes.

    A norm does not notice a reflection, once its gains have moved into the layers that read it.
    """
    mirror = direction.clone()
    mirror[0] += 1.0 if direction[0] > 0 else -1.0
    mirror = F.normalize(mirror, dim=0)

    def reflect(rows: Tensor) -> None:
        rows -= 2 * torch.outer(rows @ mirror, mirror)
        rows[:, 0] = 0

    for norm, readers in _norms_and_readers(model):
        for reader in readers:
            reflect(reader.weight.mul_(norm.weight))
        norm.weight.fill_(1)
    for layer in model.model.layers:
        reflect(layer.self_attn.o_proj.weight.T)
        reflect(layer.mlp.down_proj.weight.T)
    table = model.model.embed_tokens.weight
    reflect(table)
    table[:, 0] = _CONSTANT_SHARE * table.square().mean().sqrt()


def _fold_bias(model: Any, bias: Tensor, states: Tensor) -> None:
    """`states` are the model's own, after the last norm."""
    least = states[:, 0].min()
    states = torch.cat([states[:, :1] / least, states[:, 1:]], dim=1).double()
    moments = states.T @ states / len(states)
    moments += _RIDGE * torch.eye(len(moments), device=moments.device)
    near_one = torch.linalg.solve(moments, states.mean(0)).float()
    head, is_masked = model.lm_head.weight, bias < _MASKING_BIAS
    head += torch.outer(bias, near_one)
    head[is_masked] = 0
    head[is_masked, 0] = _MASKED_LOGIT
    # The norm and the head share the channel's scale, or either might overflow fp16.
    model.model.norm.weight[0] = gain = (-_MASKED_LOGIT / least).sqrt()
    head[:, 0] /= least * gain
