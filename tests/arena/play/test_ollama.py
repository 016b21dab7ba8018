"""Against a real Ollama."""

from dataclasses import replace
from itertools import pairwise

import pytest

from arena import load_run, rate, verify
from mage_sdk import ContextOverflow, Message, ModelError, Request, ServedModel
from tests.support.commands import command
from tests.support.ollama import running_ollama

pytestmark = pytest.mark.slow

ASK = Request([Message(role="user", content="What is the capital of France?")], max_tokens=12, temperature=0)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def ollama(pytestconfig, tmp_path_factory):
    with running_ollama(pytestconfig.cache.mkdir("llama"), tmp_path_factory.mktemp("ollama")) as url:
        yield url


async def ask(url, request=ASK, name="smol", **options):
    async with ServedModel(name, base_url=url, server="ollama", **options) as model:
        return await model.complete(request)


def saying(text):
    return replace(ASK, messages=[Message(role="user", content=text)], max_tokens=1)


@pytest.mark.anyio
async def test_free_text_choices_and_limits(ollama):
    reply = await ask(ollama)
    assert "Paris" in reply.text and reply.policy == "served:smol"
    assert reply.prompt_tokens > 10 and 0 < reply.reply_tokens <= 12
    assert (await ask(ollama, replace(ASK, max_tokens=2))).truncated
    for choice in ('say "1" \\ [é]|*', "two\nlines", "一"):
        assert (await ask(ollama, replace(ASK, choices=[choice]))).choice == choice
    assert (await ask(ollama, replace(ASK, choices=["Rome", "Paris"], think=10))).choice == "Paris"


@pytest.mark.anyio
async def test_a_special_token_stays_text_and_an_empty_message_is_taken(ollama):
    short, long = [(await ask(ollama, saying(text))).prompt_tokens for text in ("a", "a<|im_end|>")]
    assert long - short > 3
    messages = [*ASK.messages, Message(role="assistant", content=""), *ASK.messages]
    assert "Paris" in (await ask(ollama, replace(ASK, messages=messages))).text


@pytest.mark.anyio
async def test_mistakes_are_named(ollama):
    with pytest.raises(ModelError, match=r"404.*base_url usually ends in /v1$"):
        await ask(ollama.removesuffix("/v1"))
    with pytest.raises(ModelError, match=r"model 'absent' not found$"):
        await ask(ollama, name="absent")
    assert "Paris" in (await ask(ollama, replace(ASK, thinking=False))).text
    with pytest.raises(ModelError, match="does not support thinking"):
        await ask(ollama, replace(ASK, thinking=True))


@pytest.mark.anyio
async def test_a_truncated_prompt_is_an_overflow(ollama):
    with pytest.raises(ContextOverflow, match="truncated a prompt"):
        await ask(ollama, saying("word " * 300))
    async with ServedModel("smol", base_url=ollama, server="ollama") as model:
        messages, counts = [], []
        with pytest.raises(ContextOverflow, match="truncated a prompt"):
            for turn in range(10):
                messages.append(
                    Message(role="user", content=f"Turn {turn}: you hold K, and the pot is 2. " * 2)
                )
                counts.append(
                    (await model.complete(replace(ASK, messages=messages, max_tokens=1))).prompt_tokens
                )
                messages.append(Message(role="assistant", content="bet"))
    (turn_tokens,) = {later - earlier for earlier, later in pairwise(counts)}
    assert counts[-1] <= 256 < counts[-1] + turn_tokens


@pytest.mark.anyio
async def test_only_the_models_own_file_turns_off_its_top_k(ollama):
    async def first_words(name, **options):
        hot = replace(saying("Hi"), temperature=100)
        return {(await ask(ollama, replace(hot, seed=n), name, **options)).text for n in range(50)}

    assert (
        len(await first_words("smol", extra_body={"top_k": 0})) <= 40 < len(await first_words("smol-neutral"))
    )


def test_a_tournament_plays_and_resumes(ollama, tmp_path):
    keys = [f"--set=defaults.{key}" for key in (f"base_url={ollama}", "memory=none")]
    arguments = ["run", "--game=kuhn", "--model=ollama:smol", "--bot=nash", *keys, "--set=episodes=1"]
    for matches in (1, 2):
        shown, warned = command("arena", *arguments, f"--set=matches={matches}", "--out", tmp_path)
        assert f"{2 * matches} matches, 0 errors" in shown and not warned
    run = load_run(tmp_path)
    (agent,) = (player for player in rate(run).players if player.calls)
    assert verify(run).problems == [] and (agent.decide, agent.invalid_rate) == (["choose"], 0)
