"""From a model's name, hub id or path to a folder of its files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from reward_server.codecs.cosyvoice.config import read_config
from reward_server.errors import InputError
from reward_server.files.hub import Repository, fetch_folder
from reward_server.settings import MINI

_CODECS: dict[str, Path | Repository] = {
    "mini": MINI / "cosyvoice2",
    "cosyvoice2": Repository("FunAudioLLM/CosyVoice2-0.5B", "iic/CosyVoice2-0.5B"),
}
_RECOGNISERS: dict[str, Path | Repository] = {
    "mini": MINI / "sensevoice",
    "sensevoice": Repository("FunAudioLLM/SenseVoiceSmall", "iic/SenseVoiceSmall"),
}
_RECOGNISER_FILES = (
    "*.json",
    "*.txt",
    "*.yaml",
    "model.safetensors",
    "model.pt",
    "*.mvn",
    "*.model",
)


def codec_folder(model: str, files: Sequence[str], hub: str = "auto") -> Path:
    """A CosyVoice2 folder. `files` are the patterns to download if it is on a hub."""
    if model in ("cosyvoice3", "spark"):
        raise InputError(f"{model} is not supported yet. The supported family is CosyVoice2.")
    folder = _folder(model, _CODECS, ["cosyvoice2.yaml", *files], hub)
    if not (folder / "cosyvoice2.yaml").is_file():
        raise InputError(f"{folder} has no cosyvoice2.yaml. Give a CosyVoice2 folder as released.")
    return folder


def codec_identity(model: str, hub: str = "auto") -> str:
    """Enough to tell whether a policy's tokens are meant for a server's decoder."""
    flow = read_config(codec_folder(model, [], hub)).flow
    return f"CosyVoice2 of {flow.codes} codes and width {flow.encoder_width}"


def recogniser_folder(asr: str, hub: str = "auto") -> Path:
    return _folder(asr, _RECOGNISERS, _RECOGNISER_FILES, hub)


def _folder(name: str, known: dict[str, Path | Repository], files: Sequence[str], hub: str) -> Path:
    place = known.get(name, Path(name).expanduser())
    if isinstance(place, Path) and place.is_dir():
        return place
    if isinstance(place, Path):
        if not Repository.is_id(name):
            raise InputError(
                f"{name!r} is not a folder, a hub id (OWNER/NAME) or one of: {', '.join(known)}."
            )
        listed = (r for r in known.values() if isinstance(r, Repository) and name in r)
        place = next(listed, Repository(name, name))
    return fetch_folder(place, files, hub)
