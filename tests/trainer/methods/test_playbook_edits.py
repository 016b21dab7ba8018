"""Reading an editor's reply, and applying its edits."""

from random import Random

from trainer.methods.playbook.contrasts import quoted
from trainer.methods.playbook.edits import Edit, apply_edits, read_edits, says_keep


def test_edits_are_read_from_among_reasoning_and_bad_ones_are_passed_over():
    reply = (
        "<think><add>Not yet.</add></think>I will use <add> twice.\n"
        '<ADD>\n"Bet\na King."\n</ADD> <replace number="2">Fold.</replace> <remove 1/>'
        f"<remove 3><remove 0><add> </add><add>LESSON</add><add>{'x' * 501}</add><add>Cut of"
    )
    assert read_edits(reply, ["a", "b"]) == [
        Edit(new="Bet a King."),
        Edit(old="b", new="Fold."),
        Edit(old="a"),
    ]


def test_a_lesson_that_the_editor_copies_in_its_quotes_comes_back_as_it_was():
    lesson = 'Say "no" if the offer is < 40.'
    assert read_edits(f"<add>{quoted(lesson)}</add>", []) == [Edit(new=lesson)]


def test_a_removal_makes_room_and_a_repeat_or_a_second_edit_of_one_lesson_is_passed_over():
    edits = [Edit(new="B"), Edit(new="c"), Edit(new="d"), Edit(old="a", new="e"), Edit(old="a")]
    assert apply_edits(["a", "b"], edits, most=9, size=2) == (("b", "c"), [Edit(old="a"), Edit(new="c")])


def test_no_edits_pass_the_limits_or_touch_a_lesson_that_they_do_not_name():
    rng = Random(0)
    for _ in range(500):
        size, most = rng.randint(1, 6), rng.randint(1, 4)
        lessons = rng.sample("abcdefgh", rng.randint(0, size))
        edits = [Edit(old=rng.choice([None, *lessons]), new=rng.choice("abcxyz")) for _ in range(4)]
        edits += [Edit(old=old) for old in lessons if rng.random() < 0.2]
        revised, made = apply_edits(lessons, edits, most, size)
        untouched = [lesson for lesson in lessons if lesson not in {edit.old for edit in made}]
        assert [lesson for lesson in revised if lesson in untouched] == untouched
        assert len(set(revised)) == len(revised) <= size and len(made) <= most


def test_edits_in_thinking_that_follows_prose_are_ignored():
    lesson = "Use <reasoning>why</reasoning> tags"
    reply = f"Let me see.\n<think>\n<remove 1>\n<keep>\n<add>No</add></think>\n<add>{lesson}</add>"
    assert read_edits(reply, ["a"]) == [Edit(new=lesson)]
    assert not says_keep(reply)
