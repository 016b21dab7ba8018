"""A reward that comes after its episode has ended."""

import pytest

from arena import Recorder, load_run
from mage_sdk import Agent, MageError, Memory
from tests.support.toys import scripted, text_of

pytestmark = pytest.mark.anyio


async def sell(player, reward=None):
    await player.act("How much?")
    player.observe("A deposit.", 5)
    await player.end_episode(reward, "Sold.")


async def test_it_reaches_its_own_episode_in_the_record_and_not_the_next(tmp_path):
    agent = Agent(scripted("95"), decide="reply")
    player, recorder = agent.player(record=True), Recorder(tmp_path, agent, reward_range=(0, 60))
    await sell(player)
    sale = recorder.add(player.last_episode, subject="c")
    await player.act("Me again.")
    player.observe("Paid.", 30, episode=sale)
    player.observe("A tip.", 2, episode=-1)
    assert recorder.pending() == [sale] and recorder.add(player.last_episode, subject="c") == sale
    await player.end_episode(1)
    recorder.add(player.last_episode, subject="c")
    assert [row["reward"] for row in load_run(tmp_path).rows()] == [37, 1] and not recorder.pending()


@pytest.mark.parametrize("memory", ["reflection", "history", "none"])
async def test_a_restored_agent_is_told_which_episode_earned_it(memory, tmp_path):
    model = scripted("95")
    agent = Agent(model, decide="reply", memory=memory)
    player = agent.player(record=True)
    await sell(player)
    sale = Recorder(tmp_path, agent, reward_range=(0, 60)).add(player.last_episode)
    await sell(player, 0)
    player = agent.player(recall=Memory.model_validate_json(player.memory.model_dump_json()), record=True)
    for episode in (sale, 0, -2):
        player.observe("Paid.", 30, episode=episode)
    player.observe("", 4, episode=2)
    await player.act("Hello")
    told = text_of(model.requests[-1].messages).count(
        "Paid.\nLate score +30, for the episode 2 before this one"
    )
    assert told == (0 if memory == "none" else 1) and player.memory.reward == 4


@pytest.mark.parametrize("memory", ["history", "none"])
async def test_a_repeated_delivery_changes_nothing_even_after_a_restore(memory):
    agent = Agent(scripted("95"), decide="reply", memory=memory)
    player = agent.player(record=True)
    await sell(player)
    player.observe("Paid.", 30, episode=-1)
    delivered = player.memory
    player.observe("Paid.", 30, episode=0)
    assert player.memory == delivered and player.last_episode.reward == 35

    player = agent.player(recall=Memory.model_validate_json(delivered.model_dump_json()), record=True)
    player.observe("Paid.", 30.0, episode=0)
    assert player.memory.model_dump() == delivered.model_dump()


async def test_late_rewards_that_differ_in_text_amount_or_episode_all_count():
    player = Agent(scripted("95"), decide="reply").player(record=True)
    await sell(player)
    await sell(player)
    for text, reward, episode in [("Paid.", 30, 0), ("Paid.", 30, 1), ("Paid.", 2, 1), ("A tip.", 2, 1)]:
        player.observe(text, reward, episode=episode)
    assert "".join(player.memory.news).count("Late score") == 4 and player.last_episode.reward == 39


async def test_a_reward_that_overflows_a_total_is_refused_and_the_memory_still_loads():
    player = Agent(scripted("95"), decide="reply").player(record=True)
    await sell(player, 1e308)
    await player.act("How much?")
    player.observe("", 1e308)
    memory = player.memory
    for episode in (None, -1):
        with pytest.raises(MageError, match=r"adding the reward 1e\+308 to the total 1e\+308 overflows"):
            player.observe("Paid.", 1e308, episode=episode)
    with pytest.raises(MageError, match="overflows"):
        await player.end_episode(1e308)
    assert player.memory is memory and player.last_episode.reward == 1e308
    assert Memory.model_validate_json(memory.model_dump_json()).reward == 1e308


async def test_a_reward_that_overflows_only_its_step_is_refused():
    player = Agent(scripted("95"), decide="reply").player(record=True)
    player.observe("", -1e308)
    await player.act("How much?")
    player.observe("", 1e308)
    with pytest.raises(MageError, match="overflows"):
        player.observe("", 1e308)


@pytest.mark.parametrize("episode", [2, -2, True, 0.0, "", "0123"])
async def test_an_episode_that_never_was_is_refused(episode):
    player = Agent(scripted("95"), decide="reply").player(record=True)
    await sell(player)
    before = player.memory
    with pytest.raises(MageError, match=r"there is no episode|none of this memory's last 256"):
        player.observe("Paid.", 30, episode=episode)
    assert player.memory is before
