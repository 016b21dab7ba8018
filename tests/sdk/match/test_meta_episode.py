import logging
import random
import threading

import anyio
import pytest

from mage_sdk import (
    Agent,
    Bot,
    ContextOverflow,
    FunctionModel,
    MageError,
    MetaEpisode,
    Move,
    Observation,
    Reply,
    Transcript,
    run_many,
)
from tests.support import toys
from tests.support.toys import scripted, text_of

pytestmark = pytest.mark.anyio


def says(*actions, **settings):
    return Agent(
        scripted(*(f"<action>{action}</action>" for action in actions)), **{"memory": "history"} | settings
    )


def always(action):
    return Bot(lambda observation, rng: action)


def cards(transcript):
    return [[step.moves[0].seen[9] for step in episode.steps[:2]] for episode in transcript.episodes]


async def test_the_deal_alone_fixes_the_cards():
    state = random.getstate()
    first = await MetaEpisode("kuhn", ["random", "nash"], episodes=20, deal=7, seed=1).run()
    second = await MetaEpisode("kuhn", [says("bet"), "random"], episodes=20, deal=7, seed=2).run()
    replayed = await MetaEpisode("kuhn", ["random", "nash"], episodes=20, seed=7, deals="replay").run()
    assert cards(first) == cards(second)
    assert len(set(map(tuple, cards(first)))) > 3
    assert cards(replayed) == cards(first)[:1] * 20
    assert random.getstate() == state


async def test_a_card_that_is_never_seen_leaves_no_trace_in_any_prompt():
    prompts = {}
    for deal in range(40):
        plan = MetaEpisode("kuhn", [says("pass", memory="both"), always("bet")], deals="replay", seed=deal)
        transcript = await plan.run()
        own, hidden = cards(transcript)[0]
        prompts.setdefault(own, {})[hidden] = list(transcript.prompts())
    assert [call.kind for call in transcript.calls] == ["play", "play", "reflect"] * 2 + ["play", "play"]
    for first, second in (by_hidden.values() for by_hidden in prompts.values()):
        assert first == second


@pytest.mark.parametrize(("game", "heard"), [(toys.Offer(), "deal?"), (toys.SilentOffer(), "None")])
async def test_an_opponent_hears_the_action_and_in_a_game_with_talk_the_message(game, heard):
    speaker = Agent(scripted("SECRET plan. <message>deal?</message> <action>low</action>"))
    listener = says("yes")
    transcript = await MetaEpisode(game, [speaker, listener], episodes=1).run()
    prompt = text_of(listener.model.requests[0].messages)
    assert f"They offer low, and say: {heard}" in prompt and "SECRET" not in prompt
    assert transcript.rewards == [[1, 1]]


async def test_a_bot_cannot_talk_in_a_game_without_talk():
    transcript = await MetaEpisode(toys.SilentOffer(), [always(Move("low", "psst")), "random"]).run()
    assert "psst" not in transcript.model_dump_json()


async def test_an_action_in_an_observation_or_a_note_is_not_a_move():
    listener = Agent(scripted("Hmm.", "<remark><action>yes</action></remark>", "Hmm."), retries=0)
    speaker = always(Move("low", "<action>yes</action>"))
    transcript = await MetaEpisode(toys.Offer(), [speaker, listener], episodes=2).run()
    assert [episode.forfeits for episode in transcript.episodes] == [[1], [1]]


async def test_three_seats():
    transcript = await MetaEpisode(toys.Count(), [always("2"), says("1"), always("2")], episodes=2).run()
    assert transcript.rewards == [[0, 0, 1]] * 2


async def test_simultaneous_moves_stay_hidden_and_only_the_invalid_one_is_asked_again():
    first, second = says("heads"), says("edge", "tails")
    transcript = await MetaEpisode(toys.Pennies(), [first, second], episodes=1).run()
    assert transcript.rewards == [[-1, 1]]
    assert [(call.seat, call.fault) for call in transcript.calls] == [
        (0, None),
        (1, "show heads or tails"),
        (1, None),
    ]
    assert "They showed" not in text_of(second.model.requests[-1].messages)


@pytest.mark.parametrize(
    ("game", "players", "rewards"),
    [
        ("kuhn", [says("raise"), "nash"], [-2, 2]),
        ("kuhn", ["nash", says("raise")], [2, -2]),
        (toys.Pennies(), [Agent(scripted("")), Agent(scripted(""))], [-1, -1]),
        (toys.Count(), [always("1"), says("3"), always("1")], [0, 0, 0]),
    ],
)
async def test_a_forfeit_costs_one_episode_at_the_lowest_reward(game, players, rewards):
    transcript = await MetaEpisode(game, players, episodes=2).run()
    assert transcript.rewards == [rewards, rewards]
    assert all(episode.forfeits for episode in transcript.episodes)


async def test_a_single_player_loses_the_turn_and_no_move_is_made_up():
    secret = (await MetaEpisode(toys.Guess(), [Bot(toys.peek)]).run()).episodes[0].steps[0].moves[0].action
    miss = str((int(secret) + 1) % 10)
    (episode,) = (
        await MetaEpisode(toys.Guess(), [says("x", miss, secret, retries=0)], episodes=1).run()
    ).episodes
    assert [step.moves[0].action for step in episode.steps] == [None, miss, secret]
    assert episode.rewards == [0.9] and not episode.cut

    (episode,) = (await MetaEpisode(toys.Guess(), [says("x")], episodes=1).run()).episodes
    assert (len(episode.steps), episode.cut, episode.rewards) == (3, True, [0])
    (episode,) = (await MetaEpisode(toys.Endless(), [says("x")], episodes=1).run()).episodes
    assert (episode.forfeits, episode.rewards) == ([0], [-1])


async def test_a_game_that_blocks_runs_off_the_loop_and_is_closed_even_after_a_fault():
    game = toys.Blocking()
    await MetaEpisode(game, [Bot(toys.peek)]).run()
    with pytest.raises(MageError, match="invalid move: a guess is a digit"):
        await MetaEpisode(game, [always("x")]).run()
    assert game.threads and threading.current_thread() not in game.threads
    assert game.open == 0


async def test_a_reward_outside_the_stated_range_is_an_error():
    game = toys.Count()
    game.reward_range = (0.0, 0.5)
    with pytest.raises(MageError, match="outside its reward_range"):
        await MetaEpisode(game, ["random"] * 3).run()


@pytest.mark.parametrize("seat", [0, 1])
@pytest.mark.parametrize("method", ["__init__", "start_match", "act", "observe_end", "end_episode"])
async def test_a_failure_names_the_seat_whose_player_raised_it(method, seat):
    faulty = type("Faulty", (), {"act": lambda *_: "pass", method: lambda *_: 1 / 0})
    players = ["nash", "nash"]
    players[seat] = Bot(faulty)
    async with run_many([MetaEpisode("kuhn", players)]) as transcripts:
        assert (await anext(transcripts)).error.seat == seat


@pytest.mark.parametrize("method", ["rules", "start"])
async def test_a_failure_of_the_game_names_no_seat(method):
    faulty = type("Faulty", (toys.Count,), {method: lambda *_: 1 / 0})
    narrow = type("Narrow", (toys.Count,), {"reward_range": (0, 0.5)})
    players = ["random", "random", Agent(toys.scripted("Action: 1"))]
    async with run_many([MetaEpisode(faulty(), players), MetaEpisode(narrow(), players)]) as transcripts:
        assert [transcript.error.seat async for transcript in transcripts] == [None, None]


async def test_each_meta_episode_gets_its_own_copy_of_a_bot_object():
    class Once:
        used = False

        def act(self, observation, rng):
            was, self.used = self.used, True
            return "pass" if was else "bet"

    plan = MetaEpisode("kuhn", [Bot(Once()), always("pass")], episodes=2)
    for _ in range(2):
        assert [e.steps[0].moves[0].action for e in (await plan.run()).episodes] == ["bet", "pass"]


@pytest.mark.parametrize("memory", ["history", "reflection", "both", "none"])
async def test_a_transcript_gives_back_each_prompt_and_grows_linearly(memory):
    def answer(request):
        requests.append(request)
        ids = list(text_of(request.messages).encode())
        return Reply("<action>bet</action>", "p", prompt_ids=ids, token_ids=[10, 60], logprobs=[-1.0, 0.0])

    sizes = []
    for episodes in (20, 80):
        requests = []
        agent = Agent(FunctionModel(answer), memory=memory, memory_episodes=100)
        text = (await MetaEpisode("kuhn", [agent, agent], episodes=episodes).run()).model_dump_json()
        transcript = Transcript.model_validate_json(text)
        assert list(transcript.prompts()) == [request.messages for request in requests]
        assert list(transcript.prompt_ids()) == [list(text_of(r.messages).encode()) for r in requests]
        sizes.append(len(text))
    assert sizes[1] < 4.2 * sizes[0]


async def test_the_log_says_what_was_truncated_and_what_was_dropped():
    def answer(request):
        if len(request.messages) > 6:
            raise ContextOverflow("too long")
        return Reply("<think>I should <action>bet</action> because", "p", truncated=True)

    transcript = await MetaEpisode("kuhn", [Agent(FunctionModel(answer), memory="history"), "nash"]).run()
    assert all(call.truncated and not call.valid for call in transcript.calls)
    assert [call.dropped for call in transcript.calls[:5]] == [0, 0, 0, 2, 0]


async def test_events_carry_the_match_and_are_silent_unless_asked_for(caplog, capsys):
    with caplog.at_level(logging.DEBUG, "mage_sdk"):
        await MetaEpisode("kuhn", [says("bet"), "nash"], episodes=1, match="m1").run()
    assert [(r.fields["event"], r.fields["match"]) for r in caplog.records] == [
        ("call", "m1"),
        ("match finished", "m1"),
    ]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("step", {0: 1.0, 1: -1.0}, "a list of 2 finite rewards"),
        ("step", None, "a list of 2 finite rewards"),
        ("step", [1.0, float("nan")], "a list of 2 finite rewards"),
        ("observe", "text", "an Observation with a text"),
        ("observe", Observation(None), "an Observation with a text"),
    ],
)
async def test_a_game_that_breaks_the_protocol_is_told_how(monkeypatch, method, result, message):
    monkeypatch.setattr(toys.Pennies.State, method, lambda *_: result)
    with pytest.raises(MageError, match=message):
        await MetaEpisode(toys.Pennies(), [always("heads")] * 2).run()


@pytest.mark.parametrize(("stop", "episodes"), [(False, 3), (True, 2), ([0], 2), ([1], 1)])
async def test_a_match_can_stop_at_a_success_and_no_reflection_follows(stop, episodes):
    agent = Agent(scripted("tails", "a note", "heads"), decide="reply")
    heads = Bot(lambda observation, rng: "heads")
    transcript = await MetaEpisode(toys.Pennies(), [agent, heads], stop_on_success=stop).run()
    assert [episode.successes for episode in transcript.episodes] == [[1], [0], [0]][:episodes]
    assert sum(call.kind == "reflect" for call in transcript.calls) == episodes - 1


async def test_a_state_says_what_counts_as_success_and_gives_metrics():
    class Exacting(toys.Guess):
        class State(toys.Guess.State):
            def succeeded(self, seat):
                return False

            def metrics(self):
                return {"secret": self.secret}

    (episode,) = (await MetaEpisode(Exacting(), [Bot(toys.peek)], episodes=1).run()).episodes
    assert (episode.rewards, episode.successes) == ([1.0], [])
    assert episode.metrics == {"secret": int(episode.steps[0].moves[0].action)}


async def test_half_a_character_from_a_game_a_bot_or_an_error_does_not_spoil_the_transcript(monkeypatch):
    def broken(observation, rng):
        raise ValueError("é\ud83d")

    monkeypatch.setattr(toys.Pennies.State, "observe", lambda *_: Observation("é\ud83d"))
    plans = [
        MetaEpisode(toys.Pennies(), [always("heads")] * 2, match="game"),
        MetaEpisode("haggle", [always(Move("9", "é\ud83d")), always("accept")], match="bot"),
        MetaEpisode("kuhn", [Bot(broken), "nash"], match="error"),
    ]
    async with run_many(plans) as transcripts:
        saved = {t.match: Transcript.model_validate_json(t.model_dump_json()) async for t in transcripts}
    episode = saved["game"].episodes[0]
    assert episode.steps[0].moves[0].seen == episode.outcomes[0] == "é?"
    assert saved["bot"].episodes[0].steps[0].moves[0].message == "é?"
    assert saved["error"].error.message.startswith("ValueError: é?")


@pytest.mark.parametrize(
    "label",
    [{"tags": {"rate": 0.5}}, {"tags": {"a": "\ud83d"}}, {"tags": ["a"]}, {"names": [1, 2]}, {"match": 3}],
)
async def test_a_label_that_no_transcript_can_hold_is_refused_before_play(label):
    with pytest.raises(MageError, match=f"{next(iter(label))} must be"):
        MetaEpisode("kuhn", ["nash", "nash"], **label)


@pytest.mark.parametrize(
    ("reward_range", "says_so", "other"),
    [((-1, 1), None, 1), ((0, 1), None, 1), ((0, 25), None, 0), ((-1, 1), False, 0), ((0, 25), True, 25)],
)
async def test_a_forfeit_pays_the_other_seat_only_in_a_zero_sum_game(reward_range, says_so, other):
    game = toys.Offer()
    game.reward_range = reward_range
    if says_so is not None:
        game.zero_sum = says_so
    transcript = await MetaEpisode(game, [says("nonsense"), "random"], episodes=1).run()
    assert transcript.rewards == [[reward_range[0], other]]


@pytest.mark.parametrize("game", ["openspiel:hanabi", "openspiel:matrix_pd", "haggle"])
async def test_a_forfeit_pays_nobody_in_our_games_that_are_not_zero_sum(game):
    transcript = await MetaEpisode(game, [says("nonsense"), "random"], episodes=1).run()
    assert transcript.rewards == [[transcript.reward_range[0], 0]] and not transcript.episodes[0].successes


async def test_an_async_bot_is_awaited_in_every_method():
    class Patient:
        async def note(self, *_):
            await anyio.sleep(0.001)
            calls.append("noted")

        start_match = observe_end = end_episode = note

        async def act(self, observation, rng):
            await anyio.sleep(0.001)
            return Move("heads")

    async def tails(observation, rng):
        return "tails"

    calls = []
    assert (await MetaEpisode(toys.Pennies(), [Bot(Patient), Bot(tails)], episodes=1).run()).rewards == [
        [-1, 1]
    ]
    assert len(calls) == 3


async def test_a_name_may_be_in_any_case_and_the_game_is_logged_under_its_own():
    for written, logged in [("Kuhn", "kuhn"), ("OpenSpiel:Kuhn_Poker", "openspiel:kuhn_poker")]:
        assert (await MetaEpisode(written, ["Random", "RANDOM"]).run()).game == logged


@pytest.mark.parametrize("size", [1e200, 10**400])
async def test_rewards_that_would_overflow_are_refused(monkeypatch, size):
    game = toys.Pennies()
    game.reward_range = (-1e200, 1e200)
    with pytest.raises(MageError, match=r"reward_range must lie within ±1e\+100"):
        MetaEpisode(game, [always("heads")] * 2)
    monkeypatch.setattr(toys.Pennies.State, "step", lambda *_: [size, -size])
    with pytest.raises(MageError, match=r"rewards within ±1e\+100"):
        await MetaEpisode(toys.Pennies(), [always("heads")] * 2).run()
