"""What the server asks of a model family.

A family's folder declares it in `__init__.py`, which `--help` imports. So its methods import its
networks only when they are called.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from reward_server.errors import InputError
from reward_server.families.tokens import Vocabulary
from reward_server.files.catalog import matching_files
from reward_server.files.digests import file_digest
from reward_server.files.hub import Repository
from reward_server.settings import Settings, Shortcuts

if TYPE_CHECKING:
    import torch

    from reward_server.families.decoder import Decoder
    from reward_server.families.prompt import BatchEncoder, PromptEncoder
    from reward_server.families.stages import Stage


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """Models that share a token layout and the architecture of their decoder."""

    has_shortcuts: ClassVar[bool] = False
    decoder_takes_voices: ClassVar[bool] = True  # If not, its tokens alone decide who speaks.

    name: str  # for --model and --family
    title: str  # as its makers write it
    models: Mapping[str, Path | Repository]  # by the names that --model takes, `name` among them
    licence: str | None  # of its released weights
    vocabulary: Vocabulary
    tokens_a_second: float
    token_pattern: str  # of its speech tokens and their markers, which no training text may hold
    tags: tuple[str, ...] = ()  # that steer it from within a text, and are not spoken
    encodes: bool = True  # whether it can turn a clip into tokens
    has_own_voices: bool = False  # whether its policy can speak without any clip
    language: str = "zh"  # of the sentences that `check` has it say
    marker: str  # a file that only this family's folders have
    policy_weights: str  # the file of a released folder that an export replaces
    # Patterns to download, for each job.
    decoder_files: tuple[str, ...]
    tokenizer_files: tuple[str, ...]
    speaker_files: tuple[str, ...]
    # The Triton models that its makers split it into, and the network that each one runs.
    stage_networks: Mapping[str, Literal["encoder", "decoder"]] = field(default_factory=dict)

    @property
    def base_name(self) -> str:
        """What to call a model of it in public, where a path would not do."""
        return self.title

    @property
    def codec_files(self) -> tuple[str, ...]:
        """The patterns of all that its decoder and its prompt encoder load."""
        return (*self.decoder_files, *self.tokenizer_files, *self.speaker_files)

    def of_model(self, fetch: Callable[[Sequence[str]], Path]) -> Family:
        """Add what one model's files say. `fetch` returns its folder, with the given patterns."""
        return self

    def load_decoder(self, folder: Path, device: torch.device) -> Decoder:
        raise NotImplementedError

    def random_decoder(self, device: torch.device) -> Decoder:
        """Build a decoder of the released size, with random weights."""
        raise NotImplementedError

    def load_encoder(self, folder: Path, device: torch.device | None = None) -> PromptEncoder:
        raise NotImplementedError

    def random_tokenizer(self, device: torch.device) -> BatchEncoder | None:
        """Build a speech tokenizer of the released size with random weights, if it can."""
        return None

    def identity(self, folder: Path) -> str:
        """Describe the folder's decoder well enough to tell whether a policy's tokens suit it."""
        raise NotImplementedError

    def digests(self, folder: Path) -> dict[str, str]:
        """Hash all that decides its audio. The folder has its `codec_files`."""
        files = matching_files(folder, [self.marker, *self.codec_files])
        return {name: file_digest(path) for name, path in files.items()}

    def speaker_digests(self, folder: Path) -> dict[str, str]:
        """Hash its speaker network. The folder has its `speaker_files`."""
        files = matching_files(folder, self.speaker_files)
        return {name: file_digest(path) for name, path in files.items()}

    def prompting(self) -> dict[str, str]:
        """Hash whatever the user has said about how its policy is prompted."""
        return {}

    def own_voices(self) -> list[str]:
        """Name the voices that its policy has without any clip."""
        raise InputError(f"{self.title} has no voices of its own. Give it clips, with --prompts.")

    def check_settings(self, settings: Settings) -> None:
        """Raise, before its decoder is downloaded, for a setting that it could not use."""

    def candidate_shortcuts(self, folder: Path) -> list[Shortcuts]:
        """If it `has_shortcuts`, list the single ones to try, from the one that saves the most."""
        raise NotImplementedError

    def load_stages(self) -> dict[str, Stage]:
        """Return a stage for each name in `stage_networks`."""
        return {}
