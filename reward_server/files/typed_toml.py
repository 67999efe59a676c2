"""Settings files: TOML over a packaged base, checked against a schema."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from reward_server.errors import InputError
from reward_server.files.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Schema = TypeVar("Schema", bound=BaseModel)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def read_settings(name: str, packaged: Path, version: int) -> dict[str, Any]:
    """Values by dotted key. `name` is a path, or a file of the `packaged` folder, as `base` is."""
    known = {path.stem: path for path in sorted(packaged.glob("*.toml"))}
    path = known.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"{name!r} is neither a TOML file nor one of: {', '.join(known)}.")
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if document.get("version", version) != version:
        raise InputError(
            f"{path} has version {document['version']!r}, but this speech-grpo reads version "
            f"{version}. Upgrade it, or correct the version."
        )
    base = document.pop("base", None)
    if base is not None and base not in tuple(known):
        raise InputError(f"{path}: base is {base!r}. Choose one of: {', '.join(known)}.")
    return ({} if base is None else read_settings(base, packaged, version)) | dotted(document)


def validated(schema: type[Schema], settings: Mapping[str, Any], what: str) -> Schema:
    try:
        return schema(**_nested(settings))
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(schema, problem)}" for problem in error.errors())
        raise InputError(f"{what} cannot be used:{problems}") from None


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in table.items():
        settings |= (
            dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return settings


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in sorted(settings.items()):
        *sections, name = key.split(".")
        table = document
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{section} cannot be both a value and a section. Look at {key}.")
        table[name] = value
    return document


def _explain(schema: Any, problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if not key or problem["type"] == "missing":
        return f"{key or 'Its settings conflict'}: {problem['msg'].removeprefix('Value error, ')}."
    if problem["type"] != "extra_forbidden":
        return f"{key} is {problem['input']!r}. {problem['msg']}."
    for section in problem["loc"][:-1]:  # through sections, and tables of them
        schema = (
            get_args(schema)[1] if get_args(schema) else schema.model_fields[section].annotation
        )
    return f"There is no setting {key}. Beside it are: {', '.join(schema.model_fields)}."
