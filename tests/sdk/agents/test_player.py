import anyio
import pytest

from mage_sdk import Agent, ContextOverflow, FunctionModel, MageError, Memory, Reflection, Reply
from tests.support.toys import scripted, text_of

pytestmark = pytest.mark.anyio
ANSWERS = ["accept", "reject"]


@pytest.mark.parametrize(
    ("memory", "sees_history", "sees_note"),
    [("none", False, False), ("history", True, False), ("reflection", False, True), ("both", True, True)],
)
async def test_what_each_memory_mode_carries_over(memory, sees_history, sees_note):
    model = FunctionModel(
        lambda r: (
            seen.append(text_of(r.messages))
            or (
                "Hmm. <remark>NOTE</remark>"
                if "is over" in r.messages[-1].content
                else "<action>accept</action>"
            )
        )
    )
    seen = []
    player = Agent(model, memory=memory).player("RULES")
    await player.act("FIRST", ANSWERS)
    await player.end_episode(1.0, "OUTCOME")
    await player.act("SECOND", ANSWERS)

    assert len(seen) == 2 + sees_note
    if sees_note:
        assert "FIRST" in seen[1] and "OUTCOME\nScore +1" in seen[1]
    assert seen[-1].startswith("RULES") and "accept, reject" in seen[-1]
    assert ("FIRST" in seen[-1], "OUTCOME" in seen[-1]) == (sees_history, sees_history)
    assert seen[-1].count("NOTE") == sees_note


async def test_prompts_grow_at_their_end():
    model = scripted("<action>accept</action>")
    player = Agent(model, memory="both", system="PERSONA", instruction="BE BRIEF").player("RULES")
    for _ in range(3):
        await player.act("An offer.", ANSWERS)
        await player.end_episode()
    assert model.requests[0].messages[0].content == "PERSONA\nRULES\nBE BRIEF"
    for before, after in zip(model.requests, model.requests[1:], strict=False):
        assert after.messages[: len(before.messages)] == before.messages


async def test_reply_is_the_whole_text_less_its_thinking():
    player = Agent(scripted("<think>low?</think> I can do *45*, <b>today</b>."), decide="reply").player()
    assert (await player.act("40?")).action == "I can do *45*, <b>today</b>."


async def test_choose_is_the_default_only_where_the_model_and_the_turn_allow_it():
    model = scripted("<action>accept</action>", chooses=True)
    await Agent(model).player().act("Well?", ANSWERS)
    await Agent(model).player().act("Well?")
    assert [request.choices for request in model.requests] == [ANSWERS, None]
    with pytest.raises(MageError, match="needs a list of actions"):
        await Agent(model, decide="choose").player().act("Well?")


async def test_an_invalid_reply_is_explained_and_asked_again():
    model = scripted("maybe", Reply("<think>so <action>accept</action>", "p", truncated=True), None, "accept")
    assert (await Agent(model, retries=2).player().act("Well?", ANSWERS)).action is None
    assert len(model.requests) == 3
    assert "names no legal action" in model.requests[1].messages[-1].content
    assert "cut off" in model.requests[2].messages[-1].content


async def test_a_rejected_move_uses_a_retry():
    model = scripted("10", "20", "30")
    player = Agent(model, decide="reply", retries=1).player()
    with pytest.raises(MageError, match="no move to reject"):
        await player.reject("too soon")
    await player.act("Your price?")
    assert (await player.reject("too low")).action == "20"
    assert "too low" in model.requests[-1].messages[-1].content
    assert (await player.reject("too low")).action is None


async def test_a_note_comes_from_the_fixed_list_or_is_not_kept():
    agent = Agent(scripted("Be Bold.", "something else"), reflection=Reflection(choices=["be bold", "wait"]))
    player = agent.player()
    await player.end_episode()
    await player.end_episode()
    await player.end_episode(reflect=False)
    assert player.memory.reflections == ("be bold",)
    assert player.memory.episode == 3


async def test_memory_saved_in_the_middle_of_an_episode_gives_the_same_next_request():
    model = scripted("<action>accept</action>")
    agent = Agent(model, memory="both")
    player = agent.player("RULES", seed=1)
    await player.act("One.", ANSWERS)
    await player.end_episode(1.0, "Sold.")
    await player.act("Two.", ANSWERS)
    player.observe("The buyer frowns.", reward=0.5)
    twin = agent.player("RULES", seed=1, recall=Memory.model_validate_json(player.memory.model_dump_json()))
    for each in (player, twin):
        await each.end_episode(1.0)
    assert model.requests[-1] == model.requests[-2]
    assert "The buyer frowns.\nScore +1.5" in model.requests[-1].messages[-1].content


async def test_a_cancelled_act_changes_nothing_and_two_at_once_are_refused():
    async def never(request):
        asked.set()
        await anyio.sleep_forever()

    asked = anyio.Event()
    player = Agent(FunctionModel(never)).player()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(player.act, "One.")
        await asked.wait()
        with pytest.raises(MageError, match="one call at a time"):
            await player.act("Two.")
        tasks.cancel_scope.cancel()
    assert player.memory == Memory()
    player.observe("Still here.")
    assert player.memory.news == ("Still here.",)


async def test_overflow_drops_the_oldest_history_but_keeps_rules_notes_and_the_present_turn():
    def answer(request):
        if len(text := text_of(request.messages)) > 900:
            raise ContextOverflow("too long")
        seen.append(text)
        return f"<action>accept</action><remark>note-{len(seen)}</remark>"

    seen = []
    player = Agent(FunctionModel(answer), memory="both").player("RULES")
    for number in range(8):
        await player.act(f"offer-{number}", ANSWERS)
        assert seen[-1].startswith("RULES") and f"offer-{number}" in seen[-1] and "accept, reject" in seen[-1]
        await player.end_episode()
    assert "offer-0" not in seen[-1] and "- note-2\n" in seen[-1]

    before = player.memory
    with pytest.raises(ContextOverflow):
        await player.act("x" * 1000, ANSWERS)
    assert player.memory == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memroy": "none"}, "unknown key 'memroy'; did you mean 'memory'"),
        ({"temperature": -1}, "temperature: should be greater than or equal to 0"),
        ({"temperature": float("nan")}, "finite"),
        ({"decide": "generate", "think": 5}, "think applies to decide='choose'"),
    ],
)
async def test_bad_settings_name_the_key(settings, message):
    with pytest.raises(MageError, match=message):
        Agent(scripted(""), **settings)


@pytest.mark.parametrize("earlier_turns", [0, 3])
async def test_overflow_in_a_retry_drops_the_failed_attempt_and_not_the_question(earlier_turns):
    def answer(request):
        if len(text := text_of(request.messages)) > 400:
            raise ContextOverflow("too long")
        seen.append(text)
        return "blah " * 80 if "PRESENT" in text and "invalid" not in text else "accept"

    seen = []
    player = Agent(FunctionModel(answer), memory="history").player("RULES")
    for _ in range(earlier_turns):
        await player.act("Earlier.", ANSWERS)
    assert (await player.act("PRESENT", ANSWERS)).action == "accept"
    assert "PRESENT" in seen[-1] and "invalid" in seen[-1] and "blah" not in seen[-1]


async def test_every_kind_of_settings_raises_the_same_error():
    with pytest.raises(MageError, match="Reflection: unknown key 'max_token'; did you mean 'max_tokens'"):
        Reflection(max_token=3)
