"""The public names, their signatures and the flags may grow, but never shrink or change."""

import pytest

from tests.support.pinning import PINNED, REFERENCE, broken, reference_page, surface_lines

BEFORE = ["gradir.f(x, axis=(0, 1), *, keep=False)", "gradir run", "gradir run -o VALUE, required"]


def test_all_that_was_public_still_works():
    assert broken(PINNED.read_text(encoding="utf-8").splitlines(), list(surface_lines())) == []


def test_all_that_is_public_is_pinned_and_documented():
    pinned = PINNED.read_text(encoding="utf-8").splitlines()
    assert [line for line in surface_lines() if line not in pinned] == [], "run `make surface`"
    assert REFERENCE.read_text(encoding="utf-8") == reference_page(), "run `make surface`"


@pytest.mark.parametrize(
    "old, new, breaks",
    [
        ("*, keep=False", "order=2, *, first=0, keep=False", False),
        (", required", "", False),
        ("gradir.f", "gradir.g", True),
        ("(x, ", "(y, ", True),
        ("(x, ", "(x, /, ", True),
        ("(x, ", "(x, order=2, ", True),
        ("(0, 1)", "(0, 2)", True),
        ("axis=(0, 1), *", "*, axis=(0, 1)", True),
        ("keep=False", "keep=False, needed", True),
        (", *, keep=False", "", True),
        ("-o VALUE", "--out VALUE", True),
        ("required", "required\ngradir run --data VALUE, required", True),
        ("required", "required\ngradir walk\ngradir walk --data VALUE, required", False),
    ],
)
def test_which_changes_break_a_caller(old, new, breaks):
    after = "\n".join(BEFORE).replace(old, new).splitlines()
    assert bool(broken(BEFORE, after)) == breaks
