"""The model card. It names no source of the data, and quotes none of it."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import ModelCardData

from tunegate.export.job import MERGED, Exported
from tunegate.gate.findings import spoken
from tunegate.gate.scores import BASE, CANDIDATE
from tunegate.methods import method
from tunegate.models.base import SCRATCH
from tunegate.registry.version import Report, Version
from tunegate.wording import capitalised, counted, escaped, fenced, table


def model_card(repo: str, version: Version, report: Report, exports: list[Exported]) -> str:
    script = method(report.method).SCRIPT
    tags = {
        "lora": report.adapted_base is not None and report.training.learning_rate > 0,
        "model-labelled": report.teacher is not None,
        "gguf": any(each.name.endswith(".gguf") for each in exports),
    }
    about = ModelCardData(
        base_model=None if report.base.is_local or report.base.id == SCRATCH else report.base.id,
        library_name="transformers"
        if report.is_chat and report.is_full_model
        else [*script.libraries, "transformers"][0],
        pipeline_tag=script.task,
        tags=["tunegate", report.method, *(tag for tag, applies in tags.items() if applies)],
    )
    return "\n\n".join([f"---\n{about.to_yaml()}\n---", *_blocks(repo, version, report, exports)]) + "\n"


def _blocks(repo: str, version: Version, report: Report, exports: list[Exported]) -> Iterator[str]:
    base = report.base_as_trained
    yield f"# {escaped(report.pipeline)}, version {version.number}"
    what = "A full model from" if report.is_full_model else "A LoRA adapter for"
    what = "A classifier on" if report.traits.is_classifier else what
    yield f"{what} {escaped(base.name)}, trained and judged by tunegate."
    facts = {
        "Base model": f"{base.name}, at revision {base.revision}",
        "Method": f"{report.method}, from {report.start or report.base_name}",
        "Training": f"{counted(report.training.steps, 'step')} on {report.trained_on}",
        "Quantization of the base": base.stored_quantization or base.quantization,
        "Data fingerprint": report.data_fingerprint,
    }
    yield table(["", ""], ([name, fact] for name, fact in facts.items()))
    if report.teacher:
        yield escaped(str(report.teacher))
    if version.gate_result:
        own, baseline = (version.gate_result.metrics.get(model, {}) for model in (CANDIDATE, BASE))
        yield "## Scores"
        yield f"On {counted(report.split['validation'], 'held-out row')}."
        yield table(
            ["", "This version", capitalised(report.base_name.removeprefix("the "))],
            ([spoken(Path(name).name), _figure(own[name]), _figure(baseline.get(name))] for name in own),
        )
    yield "## Use"
    usage = method(report.method).SCRIPT.usage(repo, report.adapted_base)
    yield fenced(usage, "python").rstrip()
    if measured := [each for each in exports if each.precision]:
        yield "## Exports"
        yield "Drift is the mean difference from the version's loss."
        yield table(
            ["Path", "Precision", "Drift a token", "Load with"],
            ([each.name, str(each.precision), _figure(each.drift), _loader(repo, each)] for each in measured),
        )


def _loader(repo: str, export: Exported) -> str:
    if export.name == MERGED:
        return f'from_pretrained, once the folder "{MERGED}" is downloaded'
    return f"llama-server --hf-repo {repo} --hf-file {export.name}"


def _figure(value: float | None) -> str:
    return "not measured" if value is None else f"{value:.3g}"
