"""The policy's tokenizer: Qwen's text tokens, CosyVoice2's tags, then the speech tokens."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import Qwen2Tokenizer

from reward_server.errors import InputError
from reward_server.rewards.tags import CONTROL_TAGS, END_OF_INSTRUCTION
from reward_server.tokens import COSYVOICE2, END_OF_TEXT

START, TASK = COSYVOICE2.markers
CHAT_TEMPLATE = (
    "{%- for turn in messages -%}"
    "{%- if turn.role == 'user' -%}" + START + "{{ turn.content }}" + TASK +
    "{%- elif turn.role == 'assistant' -%}{{ turn.content }}"
    "{%- endif -%}"
    "{%- endfor -%}"
)  # fmt: skip


def prompt_for(text: str) -> str:
    return f"{START}{text}{TASK}"


def first_speech_id(tokenizer: Any) -> int:
    return int(tokenizer.convert_tokens_to_ids(COSYVOICE2.spellings[0]))


def speech_tokenizer(backbone: Path) -> Any:
    """The order in which tokens are added gives them upstream's ids."""
    if not any((backbone / name).is_file() for name in ("vocab.json", "tokenizer.json")):
        raise InputError(f"{backbone} has no vocab.json. Download the model's whole folder.")
    tokenizer = Qwen2Tokenizer.from_pretrained(
        backbone, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT
    )
    tags = ["<|im_start|>", "<|im_end|>", END_OF_INSTRUCTION, *CONTROL_TAGS]
    tokenizer.add_tokens(tags, special_tokens=True)
    tokenizer.add_tokens(COSYVOICE2.spellings)  # not special, or verl would drop them on decoding
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer
