"""The commands that take a version elsewhere."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic import BaseModel, ValidationError

from tunegate.cli.terminal import DEFAULT_CONFIG, AsJson, ConfigFile, Name, VersionNumber, out, print_json, working
from tunegate.config.loading import Config
from tunegate.config.publishing import Exports, Hub
from tunegate.errors import InputError
from tunegate.wording import printable

Settings = TypeVar("Settings", bound=BaseModel)
_FLAGS = {"gguf": "--quant"}


def export(
    name: Name,
    out_path: Annotated[Path, typer.Option("--out", metavar="PATH", help="A new folder, or for GGUF a .gguf file.")],
    kind: Annotated[
        Literal["adapter", "merged", "gguf"] | None,
        typer.Option("--format", help="Default: the adapter, or the full model."),
    ] = None,
    quant: Annotated[str | None, typer.Option(metavar="TYPE", help="For GGUF: f16, q8_0, q4_0, q4_k_m…")] = None,
    converter: Annotated[Path | None, typer.Option(metavar="FILE", help="llama.cpp's convert_hf_to_gguf.py.")] = None,
    tolerance: Annotated[float | None, typer.Option(metavar="X", help="How far the loss may drift a token.")] = None,
    version: VersionNumber = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Write the champion as an adapter, as a full model, or as GGUF with an Ollama Modelfile."""
    with working(as_json):
        pipeline = Config(config).for_use(name)
        if kind != "gguf" and (quant or converter):
            raise InputError("--quant and --converter apply to --format gguf.")
        configured = pipeline.publish or Exports()
        settings = _validated(
            Exports,
            gguf=[quant or next(iter(configured.gguf), "q8_0")] if kind == "gguf" else [],
            converter=converter.expanduser().absolute() if converter else configured.converter,
            tolerance=configured.tolerance if tolerance is None else tolerance,
        )
        from tunegate.export.files import export_to
        from tunegate.registry.registry import Registry

        registry = Registry.of(pipeline)
        found = registry.find(version)
        made = registry.folder(found).report()
        kind = kind or ("merged" if made.is_full_model else "adapter")
        settings = settings.model_copy(update={"merged": kind == "merged"})
        done = export_to(pipeline, registry.folder(found), kind, settings, out_path.expanduser().resolve())
    if as_json:
        files = [{"path": str(path)} | each.model_dump(exclude={"name"}) for path, each in done.items()]
        print_json({"version": found.number, "format": kind, "exports": files})
        return
    out.print(f"Exported version {found.number}.", style="bold green")
    for path, each in done.items():
        drift = "not scored" if each.drift is None else f"its loss drifts by {each.drift:.2g} a token"
        out.print(printable(f"  {path}") + (f" ({each.precision}, {drift})" if each.precision else ""))
    if kind == "adapter" and made.training.quantization == "nf4":
        out.print("  Load its base in nf4 with double quantization, as it was trained.")


def push(
    name: Name,
    repo: Annotated[str | None, typer.Option(metavar="ID", help="Default: publish.hub, or <user>/NAME.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Create a public repository, or allow one.")] = False,
    version: VersionNumber = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Upload the champion to the Hub, with a model card and the pipeline's exports."""
    with working(as_json):
        pipeline = Config(config).for_use(name)
        configured = (pipeline.publish and pipeline.publish.hub) or Hub()
        if repo not in (None, configured.repo):  # `private: false` holds only for the configured repository
            configured = Hub()
        settings = _validated(Hub, repo=repo or configured.repo, private=configured.private and not public)
        from tunegate.export.publish import push_version
        from tunegate.registry.registry import Registry

        registry = Registry.of(pipeline)
        found = registry.find(version)
        repository, is_new = push_version(pipeline, found, settings)
    if as_json:
        print_json({"version": found.number, "repo": repository.id, "url": repository.url, "pushed": is_new})
    else:
        out.print(f"Version {found.number} is {'now' if is_new else 'already'} at {repository.url}")


def hub(
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="An organisation, instead of you.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """List your datasets and models on the Hub."""
    with working(as_json):
        from tunegate.export.hub import HubAccount

        account = HubAccount()
        owner = owner or account.user
        found = account.holdings(owner)
    if as_json:
        print_json({"owner": owner, **found})
        return
    for kind, repos in found.items():
        out.print(printable(f"{kind.capitalize()} of {owner}"), style="bold")
        for line in [each["id"] + (" (private)" if each["private"] else "") for each in repos] or ["none"]:
            out.print(printable(f"  {line}"))


def _validated(kind: type[Settings], **values: Any) -> Settings:
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = str(first["loc"][0]), first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise InputError(f"{_FLAGS.get(key, f'--{key}')} {problem}.") from None
