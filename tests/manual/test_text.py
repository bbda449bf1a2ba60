"""What the manual names exists: commands, options, pages, headings and source files."""

import re

import pytest
import typer.main

from mmsub.cli import build_app
from tests.manual.pages import FENCED, PAGES, ROOT, commands, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def program():
    return typer.main.get_command(build_app())


def subcommand(command, words):
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


@each_page
def test_commands_have_todays_options(program, page):
    for _, block in FENCED.findall(page.read_text()):
        for words in commands(block):
            command, arguments = subcommand(program, words)
            command.make_context("mmsub", arguments)
    # In a sentence, a command may go without its required arguments.
    for span in re.findall(r"`(mmsub\s[^`]*)`", prose(page)):
        command, arguments = subcommand(program, span.split()[1:])
        known = {"--help", *(name for option in command.params for name in option.opts)}
        assert {word for word in arguments if word.startswith("--")} <= known, span


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [str(page.relative_to(ROOT)) for page in PAGES if page.name != "README.md"]
    assert [page for page in pages if f"({page})" not in readme] == []


def test_source_files_exist():
    folders = ("mmsub", "server", "client", "simulation", "tests", "benchmarks", "scripts")
    sources = [str(path) for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = {name for page in PAGES for name in re.findall(r"[\w/]+\.py\b", prose(page))}
    assert {name for name in named if not any(s.endswith(f"/{name}") for s in sources)} == set()
