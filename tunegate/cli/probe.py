"""The command probe: what fits and how long a run takes here, or what would fit on a GPU that is not here."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tunegate.cli.terminal import (
    DEFAULT_CONFIG,
    AsJson,
    ConfigFile,
    Name,
    Overrides,
    err,
    out,
    pipeline_with,
    print_json,
    working,
)
from tunegate.config.schema import Pipeline
from tunegate.wording import counted, duration, gibibytes

if TYPE_CHECKING:
    from tunegate.inspection.forecast import Forecast, Stage
    from tunegate.inspection.probe import Probe


def probe(
    name: Name,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many ordinary steps to time.")] = 3,
    device: Annotated[
        Literal["t4", "l4", "h100"] | None,
        typer.Option(case_sensitive=False, help="Plan for this GPU without having it. No weights are downloaded."),
    ] = None,
    overrides: Overrides = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Train a few steps, and say what fits in memory and how long a run will take. Nothing is kept."""
    with working(as_json):
        pipeline = pipeline_with(config, name, overrides)
        found, text = _plan_for(device, pipeline) if device else _measure(pipeline, steps)
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        out.print(text, markup=False)


def _measure(pipeline: Pipeline, steps: int) -> tuple["Probe", str]:
    from tunegate.inspection import probe
    from tunegate.pipeline.prepare import on_its_device, prepare_as_next_run

    prepared = prepare_as_next_run(pipeline, on_its_device(pipeline))
    err.print("Training on the heaviest examples, and then on ordinary ones.")
    found = probe.probe(prepared, steps)
    lines = {
        "Device": f"{found.device.upper()}, {_weights(found)}, {counted(found.workers, 'worker')}",
        "Path": found.computation,
        "Passes": _passes(found),
        "Memory": f"{gibibytes(found.peak_memory_bytes)} at the peak, with examples of up to "
        + counted(found.longest_tokens, "token"),
        "Speed": f"{found.seconds_per_step:.3g} s a step, {found.tokens_per_second:,.0f} tokens/s",
    }
    summary = f"It fits. {counted(found.steps, 'step')} will take about {duration(found.expected_seconds)}."
    if full := found.without_replay:
        summary += f" On all rows, {counted(full.steps, 'step')} would take about {duration(full.expected_seconds)}."
    return found, _laid_out(summary, lines)


def _plan_for(device: str, pipeline: Pipeline) -> tuple["Forecast", str]:
    from tunegate.inspection.forecast import forecast
    from tunegate.models.gpus import GPUS

    found = forecast(pipeline, GPUS[device])
    room = f"{found.longest_fitting_tokens:,} would fit" if found.longest_fitting_tokens else "none would fit"
    lines = {
        "Device": f"{found.device} with {gibibytes(found.free_bytes)} free, {_weights(found)}",
        "Path": found.path,
        "Examples": f"up to {counted(found.longest_tokens, 'token')}, and {room}",
    }
    if found.refusal:
        return found, _laid_out(found.refusal, lines)
    serving = found.serving
    beside = "A run fits beside it." if found.fits_beside_endpoint else "A run does not fit beside it."
    lines |= {
        "Passes": _passes(found.training),
        "Training": f"{gibibytes(found.training.peak_bytes)} at the peak",
        "Scoring": f"{gibibytes(found.scoring.peak_bytes)} at the peak",
        "Serving": f"{gibibytes(serving.peak_bytes)} with {serving.cached_tokens:,} tokens cached. {beside}",
    }
    return found, _laid_out(f"It fits on one {found.device}, by an estimate of {gibibytes(found.peak_bytes)}.", lines)


def _weights(found: "Probe | Forecast") -> str:
    return found.precision + (", 4-bit weights" if found.quantization == "nf4" else "")


def _passes(found: "Probe | Stage") -> str:
    size = f"up to {found.pass_tokens:,} tokens" if found.pass_tokens > 1 else "one row"
    return f"{size}, with{'' if found.activation_checkpointing else 'out'} activation checkpointing"


def _laid_out(summary: str, lines: dict[str, str]) -> str:
    width = 2 + max(map(len, lines))
    return "\n".join([summary, *(f"  {label:<{width}}{text}" for label, text in lines.items())])
