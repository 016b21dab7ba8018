"""What holds for every strategy, and what a strategy and a wording can do."""

import ast
import inspect
from dataclasses import replace

import anyio
import pytest

from mage_sdk import (
    Agent,
    ContextOverflow,
    FunctionModel,
    MageError,
    MageWarning,
    Memory,
    MetaEpisode,
    ModelError,
    Move,
    Question,
    Reflective,
    Wording,
)
from mage_sdk.agents.settings import AgentSettings
from tests.support import toys
from tests.support.commands import ROOT
from tests.support.toys import scripted, text_of

pytestmark = pytest.mark.anyio
VOTE = f"{ROOT}/examples/extend/vote.py:Vote"
ACTIONS = ["pass", "bet"]


class Plan(Reflective):
    async def move(self, conversation, question):
        hot = Question("Plan.", role="plan", system="You plan.", temperature=1.5, max_tokens=8)
        plan = await conversation.ask(hot)
        return await conversation.ask(question, plan.memory)


class AtOnce(Reflective):
    async def move(self, conversation, question):
        answers = []

        async def sample():
            answers.append(await conversation.ask(question))

        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(sample)
        return answers[0]


class Scores(Reflective):
    """It remembers each ending as it stands, and asks nothing."""

    async def end_episode(self, conversation, ending, reflect):
        memory = conversation.memory
        return memory.model_copy(update={"reflections": (*memory.reflections, ending)})


every_strategy = pytest.mark.parametrize("strategy", ["reflection", VOTE, Plan(), AtOnce, Scores()])


@every_strategy
async def test_the_transcript_has_every_call_as_it_was_sent_and_no_seed_twice(strategy):
    model = scripted("bet")
    transcript = await MetaEpisode("kuhn", [Agent(model, strategy=strategy, memory="both"), "nash"]).run()
    assert list(transcript.prompts()) == [list(request.messages) for request in model.requests]
    assert len({request.seed for request in model.requests}) == len(model.requests) >= 3
    assert {step.moves[0].action for e in transcript.episodes for step in e.steps[:1]} == {"bet"}


@every_strategy
async def test_a_recorded_episode_has_every_call_and_goes_on_from_a_saved_memory(strategy):
    async def requests(restart):
        model = scripted("bet")
        agent = Agent(model, strategy=strategy)
        player = agent.player(seed=1, record=True)
        await player.act("One.", ACTIONS)
        if restart:
            memory = Memory.model_validate_json(player.memory.model_dump_json())
            player = agent.player(seed=1, record=True, recall=memory)
        await player.act("Two.", ACTIONS)
        await player.end_episode(1, reflect=False)
        assert len(player.last_episode.calls) == len(model.requests)
        return sorted((request.seed, text_of(request.messages)) for request in model.requests)

    assert await requests(restart=True) == await requests(restart=False)


@every_strategy
async def test_a_failure_in_the_last_call_of_a_move_changes_nothing(strategy):
    counting = scripted("bet")
    await Agent(counting, strategy=strategy).player().act("Go.", ACTIONS)
    left = iter(range(len(counting.requests) - 1))

    def answer(request):
        if next(left, None) is None:
            raise ModelError("down")
        return "bet"

    player = Agent(FunctionModel(answer), strategy=strategy).player()
    with pytest.raises((ModelError, ExceptionGroup)):
        await player.act("Go.", ACTIONS)
    assert player.memory == Memory()


@every_strategy
async def test_without_memory_no_episode_sees_another(strategy):
    model = scripted("bet")
    player = Agent(model, strategy=strategy, memory="none").player()
    await player.act("Go.", ACTIONS)
    first = [request.messages for request in model.requests]
    await player.end_episode(2, "A secret.")
    await player.act("Go.", ACTIONS)
    assert [request.messages for request in model.requests] == first * 2


@every_strategy
async def test_rejections_end_with_the_retries(strategy):
    player = Agent(scripted("bet"), strategy=strategy, retries=2).player()
    moves = [await player.act("Go.", ACTIONS), *[await player.reject("no") for _ in range(3)]]
    assert [move.action for move in moves] == ["bet", "bet", "bet", None]


@pytest.mark.parametrize(
    ("replies", "winner"),
    [
        (["pass", "bet", "bet"], "bet"),
        (["bet", "pass", "?"], "bet"),
        (["?", "?", "pass"], "pass"),
        ("???", None),
    ],
)
async def test_a_vote_plays_the_majority_and_remembers_only_that(replies, winner):
    model = scripted(*replies)
    player = Agent(model, strategy=VOTE, retries=0).player()
    assert (await player.act("Go.", ACTIONS)).action == winner
    assert len({text_of(request.messages) for request in model.requests}) == 1
    assert [turn.reply.content for turn in player.memory.turns] == [winner or "?"]


async def test_a_rejection_marks_the_call_that_was_played():
    player = Agent(scripted("pass", "bet", "bet"), strategy=VOTE, retries=0).player(record=True)
    await player.act("Go.", ACTIONS)
    await player.reject("too bold")
    assert [call.fault for call in player.memory.draft.calls] == [None, "too bold", None]
    agent = Agent(scripted("x", "x", "1"), strategy=VOTE, decide="reply")
    transcript = await MetaEpisode(toys.Guess(), [agent], episodes=1, max_turns=1).run()
    assert [call.valid for call in transcript.calls] == [False, *[True] * 5]


async def test_each_call_has_its_own_role_and_sampling():
    model = scripted("Be bold.", "bet")
    agent = Agent(model, strategy=Plan(), system="You play.", temperature=0.5)
    plan, move, *_ = (await MetaEpisode("kuhn", [agent, "nash"], episodes=1).run()).calls
    assert [(call.role, call.sampling.temperature) for call in (plan, move)] == [("plan", 1.5), (None, 0.5)]
    assert [(r.messages[0].content[:9], r.max_tokens) for r in model.requests[:2]] == [
        ("You plan.", 8),
        ("You play.", 256),
    ]
    assert "Be bold." in text_of(model.requests[1].messages) and "role" not in move.model_dump()


async def test_an_overflow_after_a_plan_keeps_the_observation():
    def answer(request):
        if len(request.messages) > 2:
            raise ContextOverflow("too long")
        seen.append(request.messages[-1].content)
        return "bet"

    seen = []
    await Agent(FunctionModel(answer), strategy=Plan()).player().act("You hold K.", ACTIONS)
    assert len(seen) == 2 and all("You hold K." in text for text in seen)


@pytest.mark.parametrize("strategy", ["reflection", VOTE])
async def test_an_overflow_after_a_rejection_drops_the_earlier_move_and_keeps_this_one(strategy):
    def answer(request):
        if len(request.messages) > 4:
            raise ContextOverflow("too long")
        seen.append(text_of(request.messages))
        return "bet"

    seen = []
    player = Agent(FunctionModel(answer), strategy=strategy).player()
    await player.act("One.", ACTIONS)
    await player.act("Two.", ACTIONS)
    await player.reject("no")
    assert "Two." in seen[-1] and "One." not in seen[-1]


async def test_a_strategy_decides_what_is_remembered():
    model = scripted("bet")
    player = Agent(model, strategy=Scores()).player()
    await player.act("Go.", ACTIONS)
    await player.end_episode(2, "Won.")
    await player.act("Go.", ACTIONS)
    assert len(model.requests) == 2 and "- Won.\nScore +2" in model.requests[1].messages[0].content


class Faulty(Reflective):
    def __init__(self, fault):
        self.fault = fault

    async def move(self, conversation, question):
        answer = await conversation.ask("Go." if self.fault == "text" else question)
        return {"move": answer.move, "illegal": replace(answer, move=Move("raise"))}.get(self.fault, answer)

    async def end_episode(self, conversation, ending, reflect):
        return await conversation.ask(Question(ending)) if self.fault == "asks" else None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("text", "ask takes a Question"),
        ("move", "must return an Answer"),
        ("illegal", "played 'raise'"),
        ("asks", "when reflect is False"),
        ("nothing", "must return a Memory"),
    ],
)
async def test_a_fault_in_a_strategy_is_named(fault, cause):
    with pytest.raises(MageError, match=cause):
        await MetaEpisode("kuhn", [Agent(scripted("bet"), strategy=Faulty(fault)), "nash"], episodes=1).run()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"strategy": "reflexion"}, "did you mean 'reflection'"),
        ({"strategy": f"{VOTE}(sample=3)"}, "did you mean 'samples'"),
        ({"strategy": Wording()}, "not a strategy: it has no method move"),
        ({"strategy": 3}, "should be a spec"),
        ({"wording": "v9"}, "unknown wording"),
        ({"stratgy": "reflection"}, "did you mean 'strategy'"),
    ],
)
def test_a_bad_component_is_refused_before_any_play(keywords, cause):
    with pytest.raises(MageError, match=cause):
        Agent(scripted(""), **keywords)


def test_the_keywords_of_an_agent_are_its_settings():
    nodes = ast.walk(ast.parse(inspect.getsource(Agent)))
    typed = next(node.args for node in nodes if getattr(node, "name", None) == "__init__")
    defaults = dict(
        zip([a.arg for a in typed.kwonlyargs], map(ast.literal_eval, typed.kw_defaults), strict=True)
    )
    assert defaults == AgentSettings().settings() | {"reflection": ...}
    assert defaults.keys() <= inspect.signature(Agent).parameters.keys()


def test_a_keyword_at_our_default_replaces_that_of_a_subclass():
    class Patient(Agent):
        retries: int = 9

    assert (Patient(scripted("")).retries, Patient(scripted(""), retries=2).retries) == (9, 2)
    assert Agent(scripted(""), retries=2).model_dump(exclude_unset=True) == {"retries": 2}


async def test_no_word_of_ours_reaches_a_prompt_past_the_wording():
    sentences = {name: "#" for name in vars(Wording) if name.isupper()}
    methods = {name: lambda *_: "#" for name in vars(Wording) if name.islower() and name[0] != "_"}
    wordless = type("Wordless", (Wording,), sentences | methods)

    class Mute(toys.Guess):
        max_turns = 6

        def rules(self, seat):
            return ""

    for replies in ([""], ["0", "1", ""], ["0"]):
        model = scripted(*replies)
        agent = Agent(model, wording=wordless, decide="reply", memory="both", memory_episodes=2)
        await MetaEpisode(Mute(), [agent], episodes=4).run()
        told = (m.content for request in model.requests for m in request.messages if m.role != "assistant")
        assert set(" ".join(told).split()) <= {"#", "Guess", "a", "digit.", "No.", "Right."}
        assert {(request.cue, request.follow_up) for request in model.requests} == {("#", "#")}


@pytest.mark.parametrize(
    ("base", "names", "meant"),
    [
        (Reflective, ["act"], "move or end_episode"),
        (Reflective, ["move", "end_episodes"], "end_episode"),
        (Wording, ["action", "score"], "actions"),
    ],
)
def test_a_method_that_overrides_nothing_gets_a_warning(base, names, meant):
    with pytest.warns(MageWarning, match=f"overrides nothing; did you mean {meant}\\?"):
        type("Mine", (base,), dict.fromkeys(names, lambda self: None))


@pytest.mark.parametrize("base", [Reflective, Wording])
def test_a_subclass_may_have_other_bases(base):
    class Mine[Note](base): ...

    assert isinstance(Mine[str](), base)


def test_a_subclass_may_add_sentences_and_helpers():
    class Mine(Wording):
        PLAN = "Plan."
        CHOOSE = "Pick."

        def plan(self):
            return self.PLAN

    assert Agent(FunctionModel(str), wording=Mine()).wording.plan() == "Plan."


def test_a_misspelt_sentence_is_refused():
    with pytest.raises(MageError, match="did you mean 'REFLECT'"):
        type("Mine", (Wording,), {"REFLEKT": ""})
