"""The report's summary for Prefect. It names rows by file and line, and leaves their text to the full report."""

from collections.abc import Iterator

from tunegate.gate.findings import spoken
from tunegate.report.content import ReportContent, figure, interval
from tunegate.wording import capitalised, counted, escaped, first_few, table

_WRONG_ROWS = 10


def as_markdown(content: ReportContent, report_url: str | None) -> str:
    elsewhere = f"The full report is report.html in the MLflow run {content.outcome.mlflow_run_id}."
    return "\n\n".join([*_blocks(content), f"[The full report]({report_url})" if report_url else elsewhere]) + "\n"


def _blocks(content: ReportContent) -> Iterator[str]:
    yield f"**{escaped(content.outcome.sentence())}**"
    if content.report.teacher:
        yield escaped(str(content.report.teacher))
    findings = (
        [each.result if each.passed else "FAILED", each.name, capitalised(each.reason), interval(each)]
        for each in content.verdict.findings
    )
    yield table(["Result", "Check", "Finding", "Value and interval"], findings)
    yield content.about_intervals()
    yield table(
        [capitalised(content.rows_title), *content.names.values()],
        ([name, *cells] for name, cells in content.scores().items()),
    )
    yield from filter(None, [content.about_corrections()])
    if content.others:
        others = ([f"Version {each.number}", each.status, capitalised(each.reason)] for each in content.others)
        yield table(["Also judged", "Status", "Finding"], others)
    yield from map(escaped, content.about_judge(content.judge))
    if trials := content.trials():
        yield table(trials[0], trials[1:])
    yield f"{content.training()} {content.about_rollouts() or ''}".strip()
    if about_takeover := content.about_takeover():
        yield from ("### Taking over from the fallback", *map(escaped, about_takeover))
    if takeover := content.takeover():
        yield table(takeover[0], takeover[1:])
    if coverage := content.coverage():
        yield "### Messages that can be handled automatically"
        yield from (table(coverage[0], coverage[1:]), content.about_coverage())
    if scope := content.about_scope():
        yield from ("### Out of scope", scope)
    if (mistakes := content.mistakes) and mistakes.wrong:
        yield f"### {mistakes.wrong:,} of {counted(mistakes.rows, 'row')} answered wrongly"
        yield escaped(first_few([row.place for row in mistakes.wrong_rows], _WRONG_ROWS))
    if changes := content.changes:
        yield f"### Since {content.baseline.lower()}"
        yield changes.sentence()
        if changes.settings:
            yield table(["Setting", "Before", "Now"], ([key, *values] for key, values in changes.settings.items()))
    for title, metric, cases in content.galleries():
        if cases:
            yield f"### {title}, in {escaped(spoken(metric))}"
            scores = ([each.place, figure(each.baseline_score), figure(each.candidate_score)] for each in cases)
            yield table(["Row", content.baseline, content.names["candidate"]], scores)
