"""A verdict as a page of Markdown. It holds figures and tunegate's own words, and no text from the data."""

from tunegate.config.schema import Gate
from tunegate.gate.verdict import Check, Verdict


def as_markdown(sentence: str, verdict: Verdict, policy: Gate) -> str:
    bounds = f"Each bound holds with {policy.confidence:.1%} confidence." if policy.confidence else ""
    lines = [
        "# Verdict",
        "",
        sentence,
        "",
        "| Check | Result | Rows | Loss to beat | Candidate's loss | Improvement | Bounds |",
        "|---|---|--:|--:|--:|--:|---|",
        *map(_row, verdict.checks),
        "",
        f"Loss is in nats per trained token. {bounds}",
    ]
    return "\n".join(lines) + "\n"


def _row(check: Check) -> str:
    result, found = "passed" if check.passed else "**failed**", check.comparison
    if found is None:
        return f"| {check.name} | {result}: {check.reason} | | | | | |"
    bounds = "" if found.at_least == found.at_most else f"{found.at_least:+.4f} to {found.at_most:+.4f}"
    figures = f"{found.rows:,} | {found.rival:.4f} | {found.candidate:.4f} | {found.improvement:+.4f}"
    return f"| {check.name} | {result} | {figures} | {bounds} |"
