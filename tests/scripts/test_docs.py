import re

from scripts.write_config_reference import PAGE, render
from tests.support import ROOT

SCRIPT = r"\b(?<!/)(?:scripts|docker|examples|benchmarks|tests/acceptance)/\w+\.\w+"


def test_the_config_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run scripts/write_config_reference.py"


def test_every_link_to_a_heading_finds_it():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text(encoding="utf-8"))
        assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page.name))] == [], page


def test_every_link_and_script_that_the_docs_name_exists():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text(encoding="utf-8")
        named = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
        named += [ROOT / script for script in re.findall(SCRIPT, text)]
        assert [path for path in named if not path.exists()] == [], page
