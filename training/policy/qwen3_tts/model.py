"""The talker and its code predictor, as one model that transformers can save and load.

Importing this module registers the class with transformers.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3Model,
    Qwen3PreTrainedModel,
)

from reward_server.errors import InputError
from reward_server.families.qwen3_tts.config import CODEBOOKS, CODES, STOP_CODE
from training.policy.frames import FrameInputs, FramePrompt, predictor_inputs

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "rms_norm_eps"),
)


class TalkerConfig(Qwen3Config):
    """Qwen3's config, for the talker. Its `vocab_size` is the text's, and it has these besides:

    - `predictor`: the arguments of the code predictor's own Qwen3Config.
    - `later_sampling`: how the predictor draws when it is served.
    - `released`: the makers' whole config, which has the ids of the prompts.
    - `non_streaming_mode`: the layout of the prompts, or None for the makers' default.
    """

    model_type = "speech_qwen3"
    auto_map: ClassVar[dict[str, str]] = {}  # TRL reads it for a class that transformers lacks

    @classmethod
    def of(cls, released: dict[str, Any], **serving: Any) -> TalkerConfig:
        talker = released["talker_config"]
        own: dict[str, Any] = {
            "predictor": _sizes(talker["code_predictor_config"]),
            "released": released,
        }
        return cls(vocab_size=talker["text_vocab_size"], **_sizes(talker) | own | serving)


def _sizes(part: dict[str, Any]) -> dict[str, Any]:
    """The talker's three rotary axes always have equal positions, so plain RoPE serves."""
    rope = {"rope_type": "default", "rope_theta": part["rope_theta"]}
    return {name: part[name] for name in _SIZES} | {"rope_parameters": rope}


class TextInput(nn.Module):
    """Embeds text tokens, and projects them to the talker's width. The table is never trained."""

    table: Tensor

    def __init__(self, tokens: int, text_width: int, width: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.randn(tokens, text_width))
        self.linear_fc1 = nn.Linear(text_width, text_width)
        self.linear_fc2 = nn.Linear(text_width, width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.linear_fc2(F.silu(self.linear_fc1(self.table[ids])))


class CodePredictor(Qwen3Model):
    """Its embedding and its head each have one later codebook's rows after another's."""

    codebooks = CODEBOOKS

    def __init__(self, config: Qwen3Config, talker_width: int) -> None:
        super().__init__(config)
        rows, width = (CODEBOOKS - 1) * CODES, config.hidden_size
        self.embed_tokens = nn.Embedding(rows, talker_width)
        self.narrow = nn.Identity() if width == talker_width else nn.Linear(talker_width, width)
        self.lm_head = nn.Linear(width, rows, bias=False)
        self.post_init()

    def get_decoder(self) -> Any:
        return self


class Talker(Qwen3ForCausalLM):
    """A policy of Qwen3-TTS, in the form that `training.policy.frames` describes."""

    config_class = TalkerConfig
    _tied_weights_keys: Any = None

    def __init__(self, config: Any) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        talker, width = config.released["talker_config"], config.hidden_size
        of_codes = copy.deepcopy(config)
        of_codes.vocab_size, of_codes.pad_token_id = talker["vocab_size"], None
        self.model = Qwen3Model(of_codes)
        self.lm_head = nn.Linear(width, of_codes.vocab_size, bias=False)
        self.text = TextInput(config.vocab_size, talker["text_hidden_size"], width)
        predictor = Qwen3Config(**copy.deepcopy(config.predictor), vocab_size=1)
        self.predictor = CodePredictor(predictor, width)
        self.post_init()

    def forward(self, *_: Any, **__: Any) -> Any:
        raise InputError("A policy of Qwen3-TTS writes frames, so only speech-grpo can run it.")

    def log_probs(self, prompt: FramePrompt, completion: Sequence[int]) -> Tensor:
        """Score one completion on transformers' own code, as [frames, codebooks].

        This is the plain definition of what the generator and the update compute.
        """
        inputs = FrameInputs.of([prompt], [(prompt, completion)], self.device)
        tables = self.model.embed_tokens.weight, self.predictor.embed_tokens.weight
        x = inputs.embedded(self.text, *tables)[None, :-1]
        states = self.model(inputs_embeds=x, use_cache=False).last_hidden_state
        states, codes = states[0, -len(completion) :], inputs.codes[-len(completion) :]
        logits = self.lm_head(states).float()
        first = logits.gather(1, codes[:, :1])
        first = first - logits[:, [*range(CODES), STOP_CODE]].logsumexp(1, keepdim=True)

        x = self.predictor.narrow(predictor_inputs(self, states, codes.clamp(min=0)))
        states = self.predictor(inputs_embeds=x, use_cache=False).last_hidden_state[:, 1:]
        heads = self.predictor.lm_head.weight.unflatten(0, (-1, CODES))
        later = torch.einsum("fbw,bcw->fbc", states, heads).float().log_softmax(2)
        later = later.gather(2, codes[:, 1:, None].clamp(min=0))[..., 0]
        return torch.cat([first, later * (codes[:, :1] != STOP_CODE)], dim=1)


AutoConfig.register(TalkerConfig.model_type, TalkerConfig, exist_ok=True)
AutoModelForCausalLM.register(TalkerConfig, Talker, exist_ok=True)
