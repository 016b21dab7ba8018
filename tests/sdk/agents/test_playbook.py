"""The playbook, its file, and how an agent is given one."""

import json
from random import Random

import pytest

from mage_sdk import Agent, MageError
from mage_sdk.agents.playbook import Playbook
from mage_sdk.agents.settings import AgentSettings
from tests.support.toys import scripted

BY_HAND = """\
# Selling

<!-- Checked in May.
- Not this one. -->
* Greet first.

## Prices
1. Never go below 40,
   whatever they say.
2) Café: 10% off.
-
"""
LESSONS = ("Greet first.", "Never go below 40, whatever they say.", "Café: 10% off.")


@pytest.mark.parametrize("start, end", [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_a_file_is_read_as_people_write_and_save_it(tmp_path, start, end):
    (tmp_path / "p.md").write_bytes((start + BY_HAND.replace("\n", end)).encode())
    assert Playbook.load(tmp_path / "p.md").lessons == LESSONS


@pytest.mark.parametrize(
    "text, lessons",
    [
        ("- Ask for 90. <!-- We paid 60. -->\n- Smile.", ["Ask for 90.", "Smile."]),
        ("- Ask <!-- We paid\n- 60. --> for 90.", ["Ask for 90."]),
        ("- If asked:\n  1. greet\n\t- offer\n - Smile.", ["If asked: 1. greet - offer", "Smile."]),
        ("- Never go below\n  40. Then stop.", ["Never go below 40. Then stop."]),
        ("  - Greet.\n\n---\n\n* * *\n  - Smile.", ["Greet.", "Smile."]),
        ("---\ntitle: Selling\ntags:\n- shop\nnote: <!--\n---\n- Greet.", ["Greet."]),
        ("+++\n# Hugo\ntitle = 'Selling'\n+++\nSelling\n=\n- Greet.", ["Greet."]),
        ("Selling\n=======\nPrices\n--\n- Greet.\n\nManner\n------\n- Smile.\n---", ["Greet.", "Smile."]),
        ("---\n1. First: greet.\n---\n- Then: smile.\n---", ["First: greet.", "Then: smile."]),
    ],
)
def test_comments_stay_hidden_and_what_is_indented_stays_with_its_lesson(tmp_path, text, lessons):
    (tmp_path / "p.md").write_text(text)
    assert list(Playbook.load(tmp_path / "p.md")) == lessons


def test_any_lesson_comes_back_from_its_file_as_one_lesson(tmp_path):
    rng = Random(0)
    parts = ["\n- ", "<!--", "-->", "# ", "\r", "\u2028", "\x1b[2J", "\ud800", "1. ", "é", "-", " ", "\\"]
    parts.append("<!-- mage-sdk playbook, format 2 -->")
    playbook = Playbook("".join(rng.choices(parts, k=6)) + "x" for _ in range(100))
    playbook.save(tmp_path / "p.md")
    assert Playbook.load(tmp_path / "p.md") == playbook and len(playbook) == 100
    assert all(lesson.isprintable() for lesson in playbook)
    assert [path.name for path in tmp_path.iterdir()] == ["p.md"]


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"- One.\nTwo.\n", "line 2 is no lesson"),
        (b"- One.\n<!--\n-->\n#1 rule: smile.", "line 4 is no lesson"),
        (b"- One.\n# Prices\n  These are May's.", "line 3 is no lesson"),
        (b"- One.\nTwo.\n---", "line 2 is no lesson"),
        (b"---\ntitle: Selling\n---\nTwo.", "line 4 is no lesson"),
        (b"<!-- old\n- One.\n", "line 1 has no -->"),
        (b"<!-- mage-sdk playbook, format 2 -->\n", "format 2.*upgrade"),
        ("- é".encode("utf-16"), "save it as UTF-8"),
        (b"- x\n" * 101, "may have 100 lessons"),
        (b"- x\n- " + b"y" * 501, "lesson 2 has 501 characters"),
        (b" " * 1_000_001, "1,000,000 bytes"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, data, cause):
    (tmp_path / "p.md").write_bytes(data)
    with pytest.raises(MageError, match=f"p.md.*{cause}"):
        Playbook.load(tmp_path / "p.md")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_the_mode_of_the_file(tmp_path, mode):
    (path := tmp_path / "p.md").touch()
    path.chmod(mode)
    Playbook(LESSONS).save(path)
    assert (path.stat().st_mode & 0o777, Playbook.load(path).lessons) == (mode, LESSONS)


def test_the_id_follows_the_lessons_alone():
    assert Playbook(["a  b", "c"]).id == Playbook(["x", "a b", "c"]).without(["x"]).id
    assert len({Playbook(lessons).id for lessons in ([], ["a b"], ["a", "b"], ["b", "a"])}) == 4


def test_an_agent_takes_a_playbook_a_path_or_a_list(tmp_path):
    Playbook(LESSONS).save(path := tmp_path / "p.md")
    for given in (Playbook(LESSONS), path, list(LESSONS)):
        assert Agent(scripted("a"), playbook=given).playbook == LESSONS
    with pytest.raises(MageError, match="playbook: lesson 2 should be a text"):
        Agent(scripted("a"), playbook=["a", 3])
    with pytest.raises(MageError, match="should be a list of lessons"):
        Agent(scripted("a"), playbook={"a", "b"})


def test_stored_settings_never_open_a_path_that_they_name(tmp_path):
    Playbook(LESSONS).save(path := tmp_path / "p.md")
    with pytest.raises(ValueError, match="should be a list of lessons"):
        AgentSettings.model_validate_json(json.dumps({"playbook": str(path)}))
