"""The docs against the product."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.main import get_command

from tunegate.cli.main import app
from tunegate.config import reference
from tunegate.config.loading import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.name}:{number}": text
    for page in PAGES
    for number, text in enumerate(re.findall(r"(?s)```yaml\n(.*?)```", page.read_text()), 1)
} | {path.name: path.read_text() for path in [ROOT / "pipelines.yaml", *ROOT.glob("examples/*.yaml")]}


def as_a_file(snippet):
    """A snippet may be a part of a pipeline, or leave out what every pipeline needs."""
    written = yaml.safe_load(snippet)
    written = (
        {"pipelines": {"one": {}}} | written
        if {"pipelines", "defaults"} & {*written}
        else {"pipelines": {"one": written}}
    )
    for own in written["pipelines"].values():
        own.setdefault("data", {}).setdefault("source", "rows.csv")
        if "start_from" not in own and "model" not in written.get("defaults", {}):
            own.setdefault("model", "org/model")
    return written


def test_the_table_of_keys_and_the_schema_are_current():
    stale = [path.name for path, content in reference.current(ROOT / "docs").items() if path.read_text() != content]
    assert not stale, "run: make docs"


@pytest.mark.parametrize("name", SNIPPETS)
def test_each_example_and_snippet_is_valid_for_tunegate_and_for_an_editor(name, tmp_path):
    written = as_a_file(SNIPPETS[name])
    jsonschema.validate(written, reference.json_schema())
    config = Config(tmp_path / "pipelines.yaml", json.dumps(written).encode())
    assert [config.pipeline(each).name for each in config.names] == list(written["pipelines"])


@pytest.mark.parametrize(
    "wrong", [{"train": {"epoch": 1}}, {"method": "ppo"}, {"train": {"batch_size": 0}}, {"publish": {"gguf": "q9"}}]
)
def test_an_editor_is_told_of_a_mistake(wrong):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"pipelines": {"one": wrong}}, reference.json_schema())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], target


def test_every_command_and_option_is_named_on_the_page_of_the_interface():
    lines = (ROOT / "docs/interface.md").read_text().splitlines()
    for name, command in get_command(app).commands.items():
        row = next((line for line in lines if line.startswith("|") and f"`tunegate {name}" in line), "")
        options = [each.opts for each in command.params if each.opts[0].startswith("-") and each.name != "config"]
        assert [name] * (not row) + [own for own in options if not any(each in row for each in own)] == []


def test_each_message_under_troubleshooting_is_one_that_tunegate_gives():
    source = "".join(
        path.read_text() for folder in ("tunegate", "flows", "tasks") for path in ROOT.glob(f"{folder}/**/*.py")
    )
    messages = re.findall(r"(?m)^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert (len(messages) > 20, [message for message in messages if message not in source]) == (True, [])


def test_the_readme_leads_to_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
