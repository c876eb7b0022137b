from typing import TYPE_CHECKING, Annotated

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
from tunegate.wording import counted, duration, gibibytes

if TYPE_CHECKING:
    from tunegate.probing import Probe


def probe(
    name: Name,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many ordinary steps to time.")] = 3,
    overrides: Overrides = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Train a few steps, and say what fits in memory and how long a run will take. Nothing is kept."""
    with working(as_json):
        pipeline = pipeline_with(config, name, overrides)
        from tunegate import probing
        from tunegate.preparation import prepare_as_next_run

        prepared = prepare_as_next_run(pipeline)
        err.print("Training on the heaviest examples, and then on ordinary ones.")
        found = probing.probe(prepared, steps)
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        out.print(_as_text(found))


def _as_text(found: "Probe") -> str:
    weights = ", 4-bit weights" if found.quantization == "nf4" else ""
    passes = f"up to {found.pass_tokens:,} tokens" if found.pass_tokens > 1 else "one row"
    lines = {
        "Device": f"{found.device.upper()}, {found.precision}{weights}, {counted(found.workers, 'worker')}",
        "Path": found.computation,
        "Passes": f"{passes}, with{'' if found.activation_checkpointing else 'out'} activation checkpointing",
        "Memory": f"{gibibytes(found.peak_memory_bytes)} at the peak, with examples of up to "
        + counted(found.longest_tokens, "token"),
        "Speed": f"{found.seconds_per_step:.3g} s a step, {found.tokens_per_second:,.0f} tokens/s",
    }
    summary = f"It fits. {counted(found.steps, 'step')} will take about {duration(found.expected_seconds)}."
    return "\n".join([summary, *(f"  {label:<8}{text}" for label, text in lines.items())])
