"""Runs an export job in a worker: merges the adapter, converts the result, and measures each file's drift."""

import json
import logging
import math
import shutil
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
from peft import PeftModel
from transformers import GenerationConfig

from tunegate.data.examples import Rendered
from tunegate.data.templates.chat import ChatFormat
from tunegate.data.templates.template import Template
from tunegate.errors import TunegateError
from tunegate.export.gguf import programs, writer
from tunegate.export.gguf.ollama import modelfile
from tunegate.export.job import MERGED, MODELFILE, Exported, ExportJob
from tunegate.export.portable import make_portable
from tunegate.export.prompting import served_templates
from tunegate.fastpath.losses import Model, Plain
from tunegate.methods.chat.examples import AnswerRenderer
from tunegate.models.hardware import CPU, Device
from tunegate.models.loading import load_base, load_config
from tunegate.store import tables
from tunegate.store.files import remove, scratch

logger = logging.getLogger(__name__)
# Half precision may drift by at most this share of the adapter's own effect. Otherwise rounding could erase a small
# update entirely, and still stay within the tolerance.
_SHARE_OF_EFFECT = 0.25
_EXAMPLES = 16


class DriftMeter:
    """Compares an export's per-token losses with those of the unmerged model that the gate evaluated."""

    def __init__(self, tuned: Model, renderer: AnswerRenderer, records: Path, tolerance: float) -> None:
        rows = islice(tables.rows(tables.read(records)), _EXAMPLES)
        rendered = renderer.render([json.loads(row["record"]) for row in rows])
        self._examples = [each.examples[0] for each in rendered if isinstance(each, Rendered)]
        self._expected = self._losses(tuned)
        self.tolerance = tolerance
        with getattr(tuned, "disable_adapter", nullcontext)():
            self.effect = self.drift(tuned)
            """The drift of the base model alone."""

    def drift(self, model: Model) -> float:
        """The mean absolute difference from the adapter's loss, by token, so that errors cannot cancel."""
        return (self._losses(model) - self._expected).abs().mean().item()

    def require_within_tolerance(self, drift: float, what: str) -> float:
        if not drift <= self.tolerance:
            raise TunegateError(
                f"{what} is refused: its loss differs from the version's by {drift:.3g} a token, on "
                f"{len(self._examples)} held-out rows.\nThe tolerance is {self.tolerance:g} (publish.tolerance)."
            )
        return drift

    @torch.no_grad()
    def _losses(self, model: Model) -> torch.Tensor:
        return torch.cat(Plain("it is the reference")(model.eval(), self._examples))


def export(job: ExportJob) -> list[Exported]:
    renderer = AnswerRenderer(job.model.rendering)
    with scratch(job.output) as exact:
        meter = _merge_float32(job, renderer, exact)
        drift = meter.require_within_tolerance(meter.drift(_reload(job, exact)), "The merged model")
        done = [_gguf(job, kind, exact, renderer.chat, meter) for kind in job.gguf_names]
        if done:
            chats = job.is_chat or not renderer.chat.template.is_default
            text = modelfile(done[0].name, renderer.chat, chats=chats, has_fixed_prompt=job.has_fixed_prompt)
            (job.output / MODELFILE).write_text(text, encoding="utf-8")
            done.append(Exported(name=MODELFILE))
        if job.settings.merged:
            if not (narrow := _export_half_precision(job, exact, meter)):
                exact.rename(job.output / MERGED)
            # Safetensors writes them readable by their owner only.
            for shard in (job.output / MERGED).glob("*.safetensors"):
                shutil.copymode(shard.with_name("config.json"), shard)
            done.append(narrow or Exported(name=MERGED, precision="float32", drift=drift))
    return done


def _gguf(job: ExportJob, kind: str, exact: Path, chat: ChatFormat, meter: DriftMeter) -> Exported:
    target = job.output / job.gguf_names[kind]
    is_own = writer.obstacle(exact, chat) is None
    direct = kind if kind in (programs.OWN_TYPES if is_own else programs.CONVERTER_TYPES) else "f16"
    with scratch(job.output) as first:
        if is_own:
            writer.write(first, exact, direct, name=job.name, chat=chat)
        else:
            assert job.settings.converter
            programs.convert(job.settings.converter, exact, first, direct)
        if direct == kind:
            first.rename(target)
        else:
            programs.quantize(first, target, kind)
    if not is_own:
        return Exported(name=target.name, precision=kind)
    drift = meter.drift(writer.read_into(_reload(job, exact), target))
    if kind == "f16" or not math.isfinite(drift):  # quantized types are expected to drift
        meter.require_within_tolerance(drift, target.name)
    elif drift > meter.tolerance:
        logger.info("%s has rounded its weights: its loss drifts by %.3g a token.", target.name, drift)
    return Exported(name=target.name, precision=kind, drift=drift)


def _merge_float32(job: ExportJob, renderer: AnswerRenderer, folder: Path) -> DriftMeter:
    """Write the merged model in float32, and return the meter that measures an export against the adapter."""
    base, rendering, adapter = job.model.base, job.model.rendering, job.model.weights
    bare: Model = load_base(base, CPU)
    tuned = PeftModel.from_pretrained(bare, adapter) if adapter else bare
    meter = DriftMeter(tuned, renderer, job.records, job.settings.tolerance)
    if adapter and getattr(bare, "is_quantized", False):  # the adapter was trained on the quantized weights
        tuned = PeftModel.from_pretrained(tuned.unload().dequantize(torch.float32), adapter)
    model: Model = tuned.merge_and_unload() if adapter else tuned
    model.generation_config = GenerationConfig.from_pretrained(rendering.tokenizer)
    model.save_pretrained(folder)
    tokenizer = Template.load(rendering).tokenizer
    tokenizer.chat_template = served_templates(renderer.chat, rendering.system_prompt, is_fixed=job.has_fixed_prompt)
    tokenizer.save_pretrained(folder)
    for path in job.description.glob("*.model"):  # transformers no longer saves it, and llama.cpp's converter needs it
        shutil.copyfile(path, folder / path.name)
    make_portable(folder)
    return meter


def _reload(job: ExportJob, folder: Path, device: Device = CPU) -> Model:
    return load_base(job.model.base.model_copy(update={"id": str(folder), "quantization": "none"}), device)


def _export_half_precision(job: ExportJob, exact: Path, meter: DriftMeter) -> Exported | None:
    """The export in the precision that the base model came in, unless that rounds too much of the adapter away."""
    device, target = Device("cpu", load_config(job.model.base).dtype), job.output / MERGED  # type: ignore[arg-type]
    if device.dtype not in (torch.bfloat16, torch.float16):
        return None
    shutil.copytree(exact, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    _reload(job, exact, device).save_pretrained(target)
    make_portable(target)
    drift = meter.drift(_reload(job, target))
    if drift <= min(meter.tolerance, _SHARE_OF_EFFECT * meter.effect):
        return Exported(name=MERGED, precision=device.precision, drift=drift)
    logger.info("In %s the merged model drifts by %.3g a token, so it stays in float32.", device.precision, drift)
    remove(target)
    return None
