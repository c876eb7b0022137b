"""Does an export job. Every format is made from one merged model, which has been reloaded and scored."""

import logging
import math
import shutil
from pathlib import Path

from tunegate.export import merged
from tunegate.export.drift import Yardstick
from tunegate.export.gguf import programs, support, weights
from tunegate.export.gguf.ollama import modelfile
from tunegate.export.job import MERGED, MODELFILE, Exported, ExportJob
from tunegate.methods.adapter.examples import AnswerRenderer
from tunegate.store.files import scratch
from tunegate.templates.chat import ChatFormat

logger = logging.getLogger(__name__)


def export(job: ExportJob) -> list[Exported]:
    renderer = AnswerRenderer(job.model.rendering)
    with scratch(job.output) as exact:
        yardstick = merged.merge_exactly(job, renderer, exact)
        drift = yardstick.insist(yardstick.drift(merged.reload(job, exact)), "The merged model")
        done = [_gguf(job, kind, exact, renderer.chat, yardstick) for kind in job.gguf_names]
        if done:
            chats = bool(job.model.weights) or not renderer.chat.template.is_default
            (job.output / MODELFILE).write_text(modelfile(done[0].name, renderer.chat, chats=chats), encoding="utf-8")
            done.append(Exported(name=MODELFILE))
        if job.settings.merged:
            if not (narrow := merged.narrowed(job, exact, yardstick)):
                exact.rename(job.output / MERGED)
            for shard in (job.output / MERGED).glob("*.safetensors"):  # which are written for their owner alone
                shutil.copymode(shard.with_name("config.json"), shard)
            done.append(narrow or Exported(name=MERGED, precision="float32", drift=drift))
    return done


def _gguf(job: ExportJob, kind: str, exact: Path, chat: ChatFormat, yardstick: Yardstick) -> Exported:
    target = job.output / job.gguf_names[kind]
    is_own = support.obstacle(exact, chat) is None
    direct = kind if kind in (programs.OWN_TYPES if is_own else programs.CONVERTER_TYPES) else "f16"
    with scratch(job.output) as first:
        if is_own:
            weights.write(first, exact, direct, name=job.name, chat=chat)
        else:
            assert job.settings.converter
            programs.convert(job.settings.converter, exact, first, direct)
        if direct == kind:
            first.rename(target)
        else:
            programs.quantize(first, target, kind)
    if not is_own:
        return Exported(name=target.name, precision=kind)
    drift = yardstick.drift(weights.read_into(merged.reload(job, exact), target))
    if kind == "f16" or not math.isfinite(drift):  # the others are chosen for being smaller than exact
        yardstick.insist(drift, target.name)
    elif drift > yardstick.tolerance:
        logger.warning("%s has rounded its weights: its loss drifts by %.3g a token.", target.name, drift)
    return Exported(name=target.name, precision=kind, drift=drift)
