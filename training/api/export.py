"""`training.export`: a policy as a folder that its makers' own code loads, or transformers."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from reward_server.errors import InputError, explain_missing
from reward_server.families import local_model
from reward_server.files import NEW_FOLDER, check_output
from reward_server.settings import Settings, family_file
from training.policy.origin import Origin

EXPORT_FORMATS = ("native", "transformers")


@dataclass(frozen=True)
class ExportedModel:
    """A folder that `export` has written."""

    folder: Path
    step: int | None  # whose policy it holds, if the source was a run
    kl: float | None = None  # from the native policy, in nats a token, if a bias was folded in

    def __fspath__(self) -> str:
        return str(self.folder)


def export(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str = "native",
    model: str | os.PathLike[str] | None = None,
    hub: str = Settings.hub,
) -> ExportedModel:
    """Write a policy's folder, or a run's latest policy, to the new folder `output`.

    The `native` format has the other files of `model`, which is by default the one that the policy
    came from. The `transformers` format is the policy alone, as a stock model.
    """
    source, output = Path(source).expanduser(), Path(output).expanduser()
    base = None if model is None else os.fspath(model)
    Settings(hub=hub)  # This refuses an unknown hub.
    if format not in EXPORT_FORMATS:
        raise InputError(f"The format is {format!r}. Choose {' or '.join(EXPORT_FORMATS)}.")
    if format == "transformers" and base and not family_file(base):
        raise InputError("The transformers format has the policy alone, so leave out --model.")
    check_output(output, NEW_FOLDER, [source, base and local_model(base)])
    if not any((source / name).is_file() for name in ("config.json", "run.json")):
        raise InputError(
            f"{source} has no config.json. Give a policy's folder or a finished run's."
        )
    with explain_missing("train"):
        from training.policy.folders import model_with_its_voices, read_policy
        from training.runs.model_card import write_model_card

    if base:
        base = model_with_its_voices(str(source), base, hub)
    described_by = base if base and family_file(base) else None  # It reads any stock folder.
    policy, kl = read_policy(str(source), hub, described_by), None
    if format == "native":
        policy.export(output, base, hub)
    else:
        from training.runs.stock_export import stock_policy

        policy, kl = stock_policy(policy)
        policy.save(output)
    write_model_card(output, source, base or policy.base, hub, kl)
    return ExportedModel(output, Origin.of(str(source)).step, kl)
