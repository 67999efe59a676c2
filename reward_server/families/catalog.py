"""The families, and finding and loading the model that a user names. Light to import."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from reward_server.errors import InputError, explain_missing
from reward_server.families.cosyvoice import COSYVOICE2, COSYVOICE3
from reward_server.families.family import Family
from reward_server.families.qwen3_tts import QWEN3_TTS
from reward_server.families.spark import SPARK
from reward_server.files.catalog import Catalog
from reward_server.settings import OWN_VOICES, PACKAGED_FAMILIES, Settings, family_file

if TYPE_CHECKING:
    import torch

    from reward_server.families.decoder import Decoder
    from reward_server.families.prompt import PromptEncoder

FAMILIES: dict[str, Family] = {
    family.name: family for family in (COSYVOICE2, COSYVOICE3, SPARK, QWEN3_TTS)
}

_RELEASED = {
    name: family
    for family in FAMILIES.values()
    for name, location in family.models.items()
    if not isinstance(location, Path)
}
FAMILY_NAMES = (*_RELEASED, *PACKAGED_FAMILIES)
_MODELS = Catalog(
    {name: location for family in FAMILIES.values() for name, location in family.models.items()}
)

FAMILY_FILE_ADVICE = (
    "For any other Hugging Face speech model, write a family file and give that as the model. "
    "docs/own-model.md shows how."
)


def model_family(model: str, hub: str = "auto") -> Family:
    if model in _RELEASED:
        return _RELEASED[model]
    if path := family_file(model):
        with explain_missing("scorer"):
            from reward_server.families.from_file.family import read_family
        return read_family(path, hub, is_named=path == Path(model).expanduser())
    fetch = partial(model_folder, model, hub=hub)
    return _family_in(fetch([])).of_model(fetch)


def model_folder(model: str, files: Sequence[str], hub: str = "auto") -> Path:
    """Return a model's released folder. From a hub, the files that match `files` are fetched."""
    if path := family_file(model):
        return path.parent
    markers = [family.marker for family in FAMILIES.values()]
    folder = _MODELS.folder(model, [*markers, *files], hub)
    _family_in(folder)  # This raises if the folder is not a model's.
    return folder


def codec_identity(model: str, hub: str = "auto") -> str:
    return model_family(model, hub).identity(model_folder(model, [], hub))


def check_model(model: str) -> None:
    """Raise if `model` is neither a name, a hub id nor a model's folder. Nothing is downloaded."""
    if family_file(model):
        model_family(model)
    elif isinstance(location := _MODELS.locate(model), Path):
        _family_in(location)


def local_model(model: str) -> Path | None:
    return None if model in PACKAGED_FAMILIES else _MODELS.local_path(model)


def speaker_digests(model: str, hub: str = "auto") -> dict[str, str]:
    family = model_family(model, hub)
    return family.speaker_digests(model_folder(model, family.speaker_files, hub))


def has_speaker_network(model: str, hub: str = "auto") -> bool:
    """Only a model that may have voices of its own has its config fetched for this."""
    if family_file(model):
        return False
    return (
        Settings(model).preset.prompts != OWN_VOICES or not model_family(model, hub).has_own_voices
    )


def decoder_digests(model: str, hub: str = "auto") -> dict[str, str]:
    """Hash the model's decoder and prompt encoder, by the names of their parts."""
    family = model_family(model, hub)
    return family.digests(model_folder(model, [family.marker, *family.codec_files], hub))


def load_decoder(settings: Settings, device: torch.device) -> Decoder:
    import torch

    family = model_family(settings.model, settings.hub)
    family.check_settings(settings)
    folder = model_folder(settings.model, family.decoder_files, settings.hub)
    with torch.random.fork_rng(devices=[]):  # A trainer may share the random generator.
        return family.load_decoder(folder, device)


def load_encoder(
    settings: Settings, device: torch.device | None = None, *, tokenizer: bool = True
) -> PromptEncoder:
    """Load the prompt encoder. Without `tokenizer`, only its speaker network is downloaded."""
    family = model_family(settings.model, settings.hub)
    files = list(family.speaker_files)
    if tokenizer:
        files += family.tokenizer_files
    return family.load_encoder(model_folder(settings.model, files, settings.hub), device)


def _family_in(folder: Path) -> Family:
    for family in FAMILIES.values():
        if (folder / family.marker).is_file():
            return family
    markers = ", ".join(family.marker for family in FAMILIES.values())
    raise InputError(
        f"{folder} has none of {markers}. Give a model's folder as released. {FAMILY_FILE_ADVICE}"
    )
