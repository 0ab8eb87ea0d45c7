"""The generated reference is current, and the glossary behind it is complete."""

import re

import pytest

from tests.docs import glossary, reference
from tests.docs.codes import raised
from tests.docs.pages import TOP

SOURCE = "\n".join(path.read_text() for path in (TOP / "src").rglob("*.py"))
INTERNAL = {"PINFOLD_COMPLETE", "PINFOLD_TRIED"}  # From one part of Pinfold to another.


@pytest.mark.parametrize("page", reference.PAGES)
def test_a_page_is_what_the_code_gives(page):
    written = (TOP / f"docs/reference/{page}.md").read_text()
    assert written == reference.render(page), "run: python -m tests.docs.reference"


def test_each_error_code_has_one_meaning():
    codes = " ".join(codes for topic in glossary.ERRORS.values() for codes in topic).split()
    assert len(codes) == len({*codes})
    assert raised().keys() - {*codes} == set()
    assert [code for code in codes if not re.search(rf"\b{code}\b", SOURCE)] == []


def test_each_environment_variable_has_a_meaning():
    assert {*re.findall(r"PINFOLD_[A-Z_]+", SOURCE)} - INTERNAL == glossary.ENVIRONMENT.keys()
