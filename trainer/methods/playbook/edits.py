"""Small edits to a playbook: how an editor writes them, and how they are applied."""

import re
from collections.abc import Sequence

from pydantic import BaseModel

from mage_sdk._internal import MAX_LESSON_LENGTH, as_lesson, without_thinking
from mage_sdk.support.thinking import mask_inline_thinking

BLANK = "LESSON"
"""Stands for a lesson in the forms that an editor is shown. A small model may copy it."""
_NUMBER = r"""\s*(?:number)?[\s=#"']{0,4}(\d{1,9})["'\s/]*"""
_TEXT = r"((?:(?!<add>|<replace).){0,2000}?)"
_EDIT = re.compile(rf"<add>{_TEXT}</add>|<replace{_NUMBER}>{_TEXT}</replace|<remove{_NUMBER}>", re.I | re.S)
_KEEP = re.compile(r"^\W{0,4}<keep\W|<keep>$", re.I | re.M)


class Edit(BaseModel, frozen=True):
    """Puts the lesson `new` in place of `old`. An addition has no `old`, and a removal no `new`."""

    old: str | None = None
    new: str | None = None


def read_edits(reply: str, lessons: Sequence[str]) -> list[Edit]:
    """Return the edits in an editor's reply, without those that name no lesson or write no valid one."""
    edits, answer = [], without_thinking(reply)
    for found in _EDIT.finditer(mask_inline_thinking(answer)):
        # Markers inside a lesson are data, so its text comes from the unmasked answer.
        added, replaced, replacement, removed = (
            group and answer[slice(*found.span(index))] for index, group in enumerate(found.groups(), 1)
        )
        number, text = replaced or removed, replacement if added is None else added
        if number and not 1 <= int(number) <= len(lessons):
            continue
        new = None if text is None else _unquoted(as_lesson(text))
        if new is None or (0 < len(new) <= MAX_LESSON_LENGTH and new != BLANK):
            edits.append(Edit(old=lessons[int(number) - 1] if number else None, new=new))
    return edits


def says_keep(reply: str) -> bool:
    """Return whether an editor chose to change nothing. One that only repeats its task has not."""
    return bool(_KEEP.search(mask_inline_thinking(without_thinking(reply))))


def apply_edits(
    lessons: Sequence[str], edits: Sequence[Edit], most: int, size: int
) -> tuple[tuple[str, ...], list[Edit]]:
    """Return the lessons after at `most` so many of the edits, and those that were made.

    A lesson that no edit names stays as it is. An edit is passed over if its lesson is there already, or
    would be one more than `size`.
    """
    revised, made = list(lessons), list[Edit]()
    for edit in sorted(edits, key=lambda edit: edit.new is not None):  # a removal makes room for the others
        is_repeat = edit.new is not None and edit.new.casefold() in map(str.casefold, revised)
        fits = edit.old in revised if edit.old else len(revised) < size
        if fits and not is_repeat and len(made) < most:
            place = revised.index(edit.old) if edit.old else len(revised)
            revised[place : place + 1] = [edit.new] if edit.new else []
            made.append(edit)
    return tuple(revised), made


def _unquoted(lesson: str) -> str:
    """Undo the quoting in which an editor sees each lesson, and which it may copy into its own."""
    if found := re.fullmatch(r'"((?:[^"\\]|\\.)*)"', lesson):
        lesson = found[1].replace(r"\"", '"').strip()
    return lesson.replace(r"\u003c", "<")
