"""CosyVoice2 and CosyVoice3: a flow makes a mel from the tokens, and a vocoder the audio."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from reward_server.families.family import Family
from reward_server.families.tokens import Vocabulary
from reward_server.files.hub import Repository
from reward_server.settings import MINI, Shortcuts

if TYPE_CHECKING:
    import torch

    from reward_server.families.decoder import Decoder
    from reward_server.families.prompt import BatchEncoder, PromptEncoder
    from reward_server.families.stages import Stage

START = "<|sos|>"  # opens a CosyVoice prompt
TASK = "<|task_id|>"  # separates its text from its speech
# Its tags for breaths, laughs and emphasis, in the order that decides their token ids.
_TAGS = (
    "[breath]", "<strong>", "</strong>", "[noise]", "[laughter]", "[cough]", "[clucking]",
    "[accent]", "[quick_breath]", "<laughter>", "</laughter>", "[hissing]", "[sigh]",
    "[vocalized-noise]", "[lipsmack]", "[mn]",
)  # fmt: skip
_STEP_SHARES = (0.6, 0.4, 0.2)  # of the model's own Euler steps, which `tune` tries
_PROMPT_SECONDS = (1.0, 2.0)

_COSYVOICE2_TOKENS = Vocabulary(
    codes=6561,
    others=("<|eos1|>", "<|eos2|>", "<|eos3|>", START, TASK),
    stops=("<|eos1|>", "<|eos2|>", "<|eos3|>"),
    not_speech_as=START,
    first_hugging_face_id=151663,
)
# The last 196 are spelled as codes are, but the flow has no row for them.
_COSYVOICE3_OTHERS = (
    START,
    "<|eos1|>",
    TASK,
    "<|fill|>",
    *(f"<|s_{n}|>" for n in range(6565, 6761)),
)
_COSYVOICE3_TOKENS = Vocabulary(
    codes=6561,
    others=_COSYVOICE3_OTHERS,
    # It is trained to end with the first, but its own code stops at any of the 200.
    stops=("<|eos1|>", *(token for token in _COSYVOICE3_OTHERS if token != "<|eos1|>")),
    not_speech_as=None,
    first_hugging_face_id=151924,
    quiet_codes=frozenset((1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323)),
)


class CosyVoiceFamily(Family):
    """Both generations. They have the same classes, which a folder's YAML file configures."""

    has_shortcuts = True

    def load_decoder(self, folder: Path, device: torch.device) -> Decoder:
        from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder

        return CosyVoiceDecoder.load(folder).to(device)

    def random_decoder(self, device: torch.device) -> Decoder:
        from reward_server.families.cosyvoice.config import RELEASED
        from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder

        return CosyVoiceDecoder(RELEASED[self.name]).to(device)

    def load_encoder(self, folder: Path, device: torch.device | None = None) -> PromptEncoder:
        from reward_server.families.cosyvoice.prompt_encoder import CosyVoiceEncoder

        return CosyVoiceEncoder(folder, device)

    def random_tokenizer(self, device: torch.device) -> BatchEncoder:
        from reward_server.families.cosyvoice.speech_tokenizer import RELEASED, SpeechTokenizer

        return SpeechTokenizer(*RELEASED[self.name]).to(device)

    def identity(self, folder: Path) -> str:
        from reward_server.families.cosyvoice.config import identity

        return identity(folder)

    def candidate_shortcuts(self, folder: Path) -> list[Shortcuts]:
        from reward_server.families.cosyvoice.config import DitFlowConfig, read_config

        flow = read_config(folder).flow
        fewer_steps = {math.ceil(share * flow.steps) for share in _STEP_SHARES} - {flow.steps}
        candidates = [Shortcuts(flow_steps=steps) for steps in sorted(fewer_steps)]
        if flow.guidance:
            candidates.append(Shortcuts(no_guidance=True))
        candidates.append(Shortcuts(shared_prompts=True))
        if isinstance(flow, DitFlowConfig):
            candidates.append(Shortcuts(fp8=True))
        return candidates + [Shortcuts(prompt_seconds=seconds) for seconds in _PROMPT_SECONDS]

    def load_stages(self) -> dict[str, Stage]:
        from reward_server.families.cosyvoice.stages import cosyvoice3_stages

        return cosyvoice3_stages() if self.stage_networks else {}


COSYVOICE2 = CosyVoiceFamily(
    name="cosyvoice2",
    title="CosyVoice2",
    licence="Apache-2.0",
    models={
        "mini": MINI / "cosyvoice2",
        "cosyvoice2": Repository("FunAudioLLM/CosyVoice2-0.5B", "iic/CosyVoice2-0.5B"),
    },
    vocabulary=_COSYVOICE2_TOKENS,
    tokens_a_second=25,
    token_pattern=r"<\|(s_\d+|eos\d|sos|task_id|fill)\|>",
    tags=_TAGS,
    marker="cosyvoice2.yaml",
    policy_weights="llm.pt",
    decoder_files=("flow.pt", "hift.pt"),
    tokenizer_files=("speech_tokenizer_v2.onnx",),
    speaker_files=("campplus.onnx",),
)
COSYVOICE3 = replace(
    COSYVOICE2,
    name="cosyvoice3",
    title="CosyVoice3",
    models={
        "cosyvoice3": Repository(
            "FunAudioLLM/Fun-CosyVoice3-0.5B-2512", "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
        )
    },
    vocabulary=_COSYVOICE3_TOKENS,
    marker="cosyvoice3.yaml",
    tokenizer_files=("speech_tokenizer_v3.onnx",),
    stage_networks={
        "audio_tokenizer": "encoder",
        "speaker_embedding": "encoder",
        "token2wav": "decoder",
        "vocoder": "decoder",
    },
)
