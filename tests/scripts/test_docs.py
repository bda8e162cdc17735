import re

from scripts.write_config_reference import PAGE, render
from tests.support import ROOT

SCRIPT = r"\b(?<!/)(?:scripts|docker|examples|benchmarks|tests/acceptance)/\w+\.\w+"


def test_the_config_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run scripts/write_config_reference.py"


def test_every_link_and_script_that_the_docs_name_exists():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text(encoding="utf-8")
        named = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
        named += [ROOT / script for script in re.findall(SCRIPT, text)]
        assert [path for path in named if not path.exists()] == [], page
