"""The report as one page that loads nothing and runs no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tunegate.gate.findings import spoken
from tunegate.report.charts import Chart, Whisker
from tunegate.report.story import Story, figure, interval
from tunegate.wording import capitalised, printable


def as_html(story: Story) -> str:
    pages = Environment(
        loader=PackageLoader("tunegate.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(capitalised=capitalised, figure=figure, interval=interval, spoken=spoken, whisker=Whisker.of)
    chart = Chart.of(story.curves, story.champion_curves)
    return printable(pages.get_template("page.html").render(story=story, chart=chart))
