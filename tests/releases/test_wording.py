"""An agent that a release saved is asked in the words that it was trained on, and answers as it did."""

from functools import cache

import anyio
import pytest

from tests.releases import plays
from tests.releases.storage import assert_kept, unpack

ROUNDING = 1e-4


@pytest.fixture(scope="module")
def saved_settings(tmp_path_factory):
    @cache
    def of(release):
        return anyio.run(plays.saved_settings, unpack(release / "files", tmp_path_factory.mktemp("release")))

    return of


@pytest.mark.each("wording")
def test_a_saved_agents_settings_give_the_same_requests(release, name, then, saved_settings):
    if (release.name, name) == ("5f8e8c7", "game haggle"):  # corrected: a forfeit paid the other seat 18
        then["transcript"]["episodes"][0] |= {"rewards": [-7.0, 0.0], "successes": []}
    assert_kept(then, anyio.run(plays.SCRIPTED[name], saved_settings(release)))


@pytest.mark.each("agents")
def test_a_saved_agent_has_the_same_prompts_and_probabilities(root, name, then):
    assert_kept(then, anyio.run(plays.saved_agent, root / name), tolerance=ROUNDING, ignore=["seconds"])


@pytest.mark.each("thoughts")
def test_a_local_model_goes_from_its_thought_to_its_choice_by_the_same_ids(root, name, then):
    async def think():
        async with plays.thinker(root, then["thinking"]) as agent:
            return await plays.local_thinking(agent, then["seed"])

    assert_kept(then["replies"], anyio.run(think), tolerance=ROUNDING, ignore=["seconds"])
