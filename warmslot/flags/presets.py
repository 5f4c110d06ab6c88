"""Lists a router's models, from its --models-dir and its --models-preset, each with its own settings."""

import configparser
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from warmslot.errors import StartupError
from warmslot.flags import values
from warmslot.flags.parsing import parse_flags, preset_arguments
from warmslot.models.loaders.gguf.file_names import model_stem, models_among, projector_among
from warmslot.settings import ModelListing, Settings

log = logging.getLogger("warmslot.serve")

Preset = dict[str, str]

_EVERY_MODEL = "*"


def read_listings(settings: Settings, arguments: Sequence[str], environment: Mapping[str, str]) -> list[ModelListing]:
    """`settings` are the router's own. A fault in one model's preset fails only that model, when it is loaded."""
    router = settings.router
    try:
        found = _models_in(Path(router.models_dir)) if router.models_dir else {}
        presets = _presets_in(Path(router.models_preset)) if router.models_preset else {}
    except OSError as error:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None
    for_all, listings = presets.pop(_EVERY_MODEL, {}), []
    for name in sorted(found | presets):
        layers = [dict(for_all), found.get(name, {"hf-repo": name}), presets.get(name, {})]
        try:
            listing = _listing(name, layers, arguments, environment)
        except (StartupError, ValueError) as error:
            log.warning("the preset of %s is wrong: %s", name, error)
            listing = ModelListing(name, settings.updated(aliases=()), fault=f"its preset is wrong: {error}")
        listings.append(listing._replace(source="models_dir" if name in found else "preset"))
    return listings


def _listing(name: str, layers: list[Preset], arguments: Sequence[str], environment: Mapping[str, str]) -> ModelListing:
    """Later layers override earlier ones, and the command line overrides them all."""
    own = {key: layer.pop(key) for layer in layers for key in ("load-on-startup", "stop-timeout") if key in layer}
    for layer in layers:
        layer.pop("dedup-cache-models", None)
    settings, notes = parse_flags(arguments, environment, layers)
    for note in sorted(set(notes) - set(parse_flags(arguments, environment)[1])):
        log.warning("%s: %s", name, note)
    return ModelListing(
        name,
        settings.updated(aliases=tuple(dict.fromkeys([name, *settings.status.aliases]))),
        preset_arguments(layers),
        values.switch(own.get("load-on-startup", "off")),
        int(values.integer(0)(own.get("stop-timeout", "10"))),
    )


def _models_in(folder: Path) -> dict[str, Preset]:
    """Finds GGUF files, and subfolders that hold one model each."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = models_among(path.name for path in paths if not path.is_dir())
    found = {model_stem(name): {"model": str(folder / name)} for name in files}
    for subfolder in filter(Path.is_dir, paths):
        try:
            names = [path.name for path in subfolder.iterdir()]
        except PermissionError:  # such as lost+found
            continue
        if models_among(names) or "config.json" in names:
            projector = projector_among(names) if models_among(names) else None
            found[subfolder.name] = {"model": str(subfolder)} | (
                {"mmproj": str(subfolder / projector)} if projector else {}
            )
    return found


def _presets_in(path: Path) -> dict[str, Preset]:
    """Keys before the first section count for every model."""
    parser = configparser.RawConfigParser(
        delimiters=["="], inline_comment_prefixes=[";", "#"], strict=False, default_section=""
    )
    parser.optionxform = str  # type: ignore[assignment, method-assign]  # -c and -C are different flags
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        parser.read_file([f"[{_EVERY_MODEL}]", *map(str.strip, lines)])  # an indent would continue the line before
    except UnicodeDecodeError as error:
        raise StartupError(f"--models-preset: {path} is not UTF-8 text: {error.reason}") from None
    except configparser.ParsingError as error:
        number = error.errors[0][0] - 1
        raise StartupError(f"--models-preset: line {number} of {path} is neither [name] nor key = value") from None
    presets = {name.strip(): dict(parser[name]) for name in parser.sections()}
    if (version := presets[_EVERY_MODEL].pop("version", "1")) != "1":
        raise StartupError(f"--models-preset: {path} has version {version!r}, and only version 1 is known")
    return presets
