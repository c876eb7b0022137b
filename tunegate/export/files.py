"""Makes the files that are shipped. None of them holds a row of the data."""

import shutil
from pathlib import Path
from typing import Literal

from tunegate.config.endpoint import Endpoint
from tunegate.config.models import Model
from tunegate.config.paths import require_free_path
from tunegate.config.publishing import Exports
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError
from tunegate.export.job import MERGED, MODELFILE, Exported, ExportJob
from tunegate.export.portable import portable_files
from tunegate.export.preflight import require_exportable, with_absolute_converter
from tunegate.methods import method
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import describe
from tunegate.registry.registry import Registry
from tunegate.registry.version import REPORT, VersionFolder
from tunegate.store.files import atomic, flush, scratch
from tunegate.store.home import Home
from tunegate.worker.parent import Worker

Format = Literal["adapter", "merged", "gguf"]
_SHIPPED = (
    *("config.json", "model*", "drawing.json", "*/*"),
    *("adapter_*", "generation_config.json", "tokenizer*", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "*.py"),
)


def model_files(pipeline: Pipeline, folder: VersionFolder) -> dict[str, Path | bytes]:
    """The files of the adapter or full model. They are picked by name, as a version's folder also has held-out rows."""
    script = method(folder.report().method).SCRIPT
    paths = sorted(
        {path for pattern in (*_SHIPPED, *script.own_files) for path in folder.path.glob(pattern) if path.is_file()}
    )
    files = {path.relative_to(folder.path).as_posix(): path for path in paths}
    if script.own_files:
        return {**files, script.path.name: script.path}
    portable = portable_files(folder.path)  # a stored version may load only under transformers 5
    return {**files, **portable, **(_template_files(pipeline, folder) if folder.report().is_chat else {})}


def shipped_templates(endpoint: Endpoint, folder: VersionFolder) -> str | dict[str, str]:
    """The version's chat template, such that it gives the prompts that the endpoint would."""
    from tunegate.data.templates.chat import ChatFormat  # slow to import
    from tunegate.export.prompting import served_templates

    rendering = folder.rendering()
    is_fixed = folder.profile().sets_aside(endpoint.system_prompt)
    return served_templates(ChatFormat.load(rendering), rendering.system_prompt, is_fixed=is_fixed)


def _template_files(pipeline: Pipeline, folder: VersionFolder) -> dict[str, bytes]:
    templates = shipped_templates(pipeline.endpoint, folder)
    named = templates if isinstance(templates, dict) else {"default": templates}
    return {
        "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja": source.encode()
        for name, source in named.items()
    }


def make_exports(
    pipeline: Pipeline, folder: VersionFolder, settings: Exports, output: Path, gguf_name: str | None = None
) -> list[Exported]:
    if folder.report().traits.is_classifier:
        raise InputError("A classifier has no merged or GGUF form. Ship it as it is, with --format adapter.")
    served = Registry.of(pipeline).spec(folder)
    settings = with_absolute_converter(pipeline.root, settings)
    if not folder.report().is_full_model:
        base = Model(id=served.base.id, revision=served.base.loading_options()["revision"])
        return _by_a_worker(pipeline, folder, served, describe(base, pipeline.root), settings, output, gguf_name)
    if folder.report().is_chat:
        return _by_a_worker(pipeline, folder, served, folder.path, settings, output, gguf_name)
    done = []
    if settings.gguf:
        if folder.report().base.scale != "text":
            raise InputError("A GGUF file is checked on held-out text, and this version was not trained on text.")
        only_gguf = settings.model_copy(update={"merged": False})
        done += _by_a_worker(pipeline, folder, served, folder.path, only_gguf, output, gguf_name)
    if settings.merged:
        _copy(model_files(pipeline, folder), output / MERGED)
        done.append(Exported(name=MERGED))
    return done


def _by_a_worker(
    pipeline: Pipeline,
    folder: VersionFolder,
    served: ModelSpec,
    description: Path,
    settings: Exports,
    output: Path,
    gguf_name: str | None,
) -> list[Exported]:
    require_exportable(settings, served.rendering, description, output)
    job = ExportJob(
        model=served.as_loaded(),
        is_chat=folder.report().is_chat,
        has_fixed_prompt=folder.profile().sets_aside(pipeline.endpoint.system_prompt),
        description=description,
        name=pipeline.name,
        records=folder.held_out,
        settings=settings,
        gguf_names={kind: gguf_name or f"{pipeline.name}.{kind}.gguf" for kind in settings.gguf},
        output=output,
    )
    with Worker.start(pipeline.method, Home.of(pipeline), cpu_only=True) as worker:  # a rollback waits for no training
        return list(map(Exported.model_validate, worker.export("tunegate.export.convert:export", job)))


def export_to(
    pipeline: Pipeline, folder: VersionFolder, kind: Format, settings: Exports, target: Path
) -> dict[Path, Exported]:
    """Export into a new or empty folder, or for GGUF a new file. The target appears complete or not at all."""
    is_file = kind == "gguf" and target.suffix.lower() == ".gguf"
    require_free_path(pipeline, target, may_be_empty=not is_file)
    if kind == "adapter":
        if folder.report().is_full_model:
            raise InputError("This version is a full model, and has no adapter. Leave --format out.")
        with atomic(target) as partial:
            _copy(model_files(pipeline, folder) | {REPORT: folder.path / REPORT}, partial)
        return {target: Exported(name=target.name)}
    with scratch(target.parent) as work:
        done = make_exports(pipeline, folder, settings, work, target.name if is_file else None)
        flush(work)
        if kind == "merged":
            return {(work / MERGED).replace(target): done[0]}
        if not is_file:
            return {work.replace(target) / done[0].name: done[0], target / MODELFILE: done[1]}
        beside = _unused(target.with_name(MODELFILE), target.with_suffix(f".{MODELFILE}"))
        return {(work / each.name).replace(path): each for path, each in zip((target, beside), done, strict=True)}


def _copy(files: dict[str, Path | bytes], target: Path) -> None:
    for name, content in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (target / name).write_bytes(content)
        else:
            shutil.copyfile(content, target / name)


def _unused(*paths: Path) -> Path:
    for path in paths:
        if not path.exists():
            return path
    raise InputError(f"{paths[-1]} exists already, and nothing is overwritten. Remove it, or name another path.")
