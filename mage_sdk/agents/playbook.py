"""A playbook is a bounded list of lessons that lasts across matches and users, and its Markdown file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from mage_sdk.support.errors import MageError
from mage_sdk.support.files import open_replacement
from mage_sdk.support.texts import storable

MAX_LESSONS = 100
MAX_LESSON_LENGTH = 500
MAX_FILE_BYTES = 1_000_000
_HEAD = '# Playbook\n\n<!-- mage-sdk playbook, format 1. Each lesson starts with "- ". -->\n\n'
_FORMAT = re.compile(r"<!--\s*mage-sdk playbook, format (\d{1,9})")
_COMMENT = re.compile(r"(?<!\\)<!--.*?(-->|\Z)", re.S)
_HEADING_OR_RULE = re.compile(r"#+(\s.*)?|([-*_=])\2{2,}|\*( \*){2,}")
_UNDERLINE = re.compile(r"=+|--+")
_FRONT_MATTER = re.compile(
    # The first entry must be a key, or this is a horizontal rule above the first lessons.
    r"\A\s*(---|\+\+\+)[ \t]*\n(?:#.*\n|[ \t]*\n)*(?![-*+•\s]|\d+[.)]|<!--)[^\n:=]+[:=].*\n"
    r"(?:.*\n)*?(?:\1|\.\.\.)[ \t]*$",
    re.M,
)
_BULLET = re.compile(r"\s*(?:[-*+•]|\d+[.)])(?:\s+|$)")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass(frozen=True, init=False)
class Playbook:
    """Lessons that an agent is told in every prompt, whoever it plays with. It cannot be changed.

    Args:
        lessons: Up to 100 texts of up to 500 characters. Each is kept as one line.

    Raises:
        MageError: A lesson is no text, is empty or is too long, or there are too many.
    """

    lessons: tuple[str, ...]

    def __init__(self, lessons: Iterable[str] = ()) -> None:
        try:
            object.__setattr__(self, "lessons", _checked(lessons))
        except ValueError as error:
            raise MageError(f"Playbook: {error}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.lessons)

    def __len__(self) -> int:
        return len(self.lessons)

    @property
    def id(self) -> str:
        """A hash of the lessons, in their order."""
        return playbook_id(self.lessons)

    def without(self, lessons: Iterable[str]) -> Self:
        """Return a playbook that has none of these lessons, such as those that `Recorder.erase` names."""
        unwanted = {lessons} if isinstance(lessons, str) else set(lessons)
        return type(self)(lesson for lesson in self.lessons if lesson not in unwanted)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a Markdown list of lessons. Front matter, headings and `<!-- comments -->` are skipped.

        Raises:
            MageError: The file cannot be read, is of a later format, passes a limit, or has a line that is
                no part of a lesson.
        """
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise ValueError(f"a playbook may have {MAX_FILE_BYTES:,} bytes, and this one has more")
            return cls(_checked(_parsed(data.decode("utf-8-sig"))))
        except OSError as error:
            raise MageError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise MageError(f"{path} is not UTF-8; save it as UTF-8") from None
        except ValueError as error:
            raise MageError(f"{path}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the lessons as Markdown. The file is replaced atomically, and keeps its permissions.

        Raises:
            OSError: The file cannot be written. It stays as it was.
        """
        target = Path(path).expanduser().resolve()
        listed = "".join(f"- {lesson}\n" for lesson in self.lessons).replace("<!--", r"\<!--")
        with open_replacement(target, target.with_name(f".{uuid4().hex}.draft")) as file:
            file.write((_HEAD + listed).encode())


def playbook_id(lessons: Sequence[str]) -> str:
    return sha256("\n".join(lessons).encode()).hexdigest()[:12]


def policy_with(policy: str, lessons: Sequence[str], graph: str | None = None) -> str:
    """Return the id of a model's `policy` when it is told these lessons, and has the `graph` of this id."""
    policy += f"+playbook:{playbook_id(lessons)}" if lessons else ""
    return f"{policy}+graph:{graph}" if graph else policy


def as_lesson(text: str) -> str:
    """Return a text as one line that a file and a terminal can hold."""
    return " ".join(_CONTROLS.sub(" ", storable(text)).split())


def lessons_of(playbook: Any) -> tuple[str, ...]:
    """Return the lessons of what an agent was given as its `playbook`.

    A text is never taken for a path here, since stored runs and agents are read through this too.
    """
    return Playbook.load(playbook).lessons if isinstance(playbook, os.PathLike) else _checked(playbook)


def _checked(given: Any) -> tuple[str, ...]:
    # A set has another order in each process, and so would the playbook's id.
    if isinstance(given, str | bytes | Mapping | set | frozenset) or not isinstance(given, Iterable):
        raise ValueError(f"should be a list of lessons, not {given!r:.60}")
    lessons = []
    for number, text in enumerate(islice(given, MAX_LESSONS + 1), start=1):
        if not (isinstance(text, str) and (lesson := as_lesson(text))):
            raise ValueError(f"lesson {number} should be a text that is not empty, not {text!r:.60}")
        if len(lesson) > MAX_LESSON_LENGTH:
            raise ValueError(
                f"lesson {number} has {len(lesson):,} characters, and may have {MAX_LESSON_LENGTH}"
            )
        lessons.append(lesson)
    if len(lessons) > MAX_LESSONS:
        raise ValueError(f"a playbook may have {MAX_LESSONS} lessons, and this one has more")
    return tuple(lessons)


def _parsed(markdown: str) -> list[str]:
    items: list[list[str]] = []
    depth = None  # of the bullet whose lesson may go on
    body = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), "\n".join(markdown.splitlines()))
    lines = _COMMENT.sub(_blanked, body).replace(r"\<!--", "<!--").expandtabs(4).split("\n")
    for number, line in enumerate(_convert_setext_headings(lines), start=1):
        text, indent, bullet = line.strip(), len(line) - len(line.lstrip()), _BULLET.match(line)
        # One stray space does not put a bullet under the one before it.
        if depth is not None and indent > depth + bool(bullet):
            items[-1].append(text)
        elif _HEADING_OR_RULE.fullmatch(text):
            depth = None
        elif bullet:
            items.append([line[bullet.end() :]])
            depth = indent
        elif text:
            raise ValueError(
                f'line {number} is no lesson; start it with "- ", or indent it to go on with one'
            )
    return [lesson for item in items if (lesson := as_lesson(" ".join(item)))]


def _convert_setext_headings(lines: Sequence[str]) -> list[str]:
    """Return the lines with each underlined heading, and its underline, in the `#` form."""
    converted = list(lines)
    for index, (line, next_line) in enumerate(pairwise(lines)):
        previous = converted[index - 1].strip() if index else ""
        # Directly below a lesson, or indented, the line may be that lesson's continuation.
        starts_block = not previous or _HEADING_OR_RULE.fullmatch(previous)
        is_text = line[:1].strip() and not _BULLET.match(line)
        if starts_block and is_text and _UNDERLINE.fullmatch(next_line.strip()):
            converted[index : index + 2] = "#", "#"
    return converted


def _blanked(comment: re.Match[str]) -> str:
    """Check a comment, and return only its line breaks, so that later lines keep their numbers."""
    if not comment[1]:
        number = comment.string.count("\n", 0, comment.start()) + 1
        raise ValueError(f"the comment on line {number} has no --> to end it")
    if (found := _FORMAT.match(comment[0])) and found[1] != "1":
        raise ValueError(f"it has format {found[1]}, which this release does not know; upgrade mage-sdk")
    return "\n" * comment[0].count("\n")
