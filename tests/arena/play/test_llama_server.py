"""Against the real server."""

import json
from collections import Counter
from dataclasses import replace
from time import sleep

import pytest

from arena import load_config, load_run, rate, verify
from arena.config.schedule import fixtures
from mage_sdk import ContextOverflow, EndpointClosed, MageWarning, Message, Request, ServedModel
from mage_sdk.messages import ToolDefinition, ToolOffer
from tests.support.commands import contents, start, wait_until
from tests.support.llama import LlamaServer

pytestmark = pytest.mark.slow

ASK = Request([Message(role="user", content="What is the capital of France?")], max_tokens=12, temperature=0)


@pytest.fixture(scope="module")
def running(pytestconfig):
    server = LlamaServer(pytestconfig.cache.mkdir("llama"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def llama(running, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", running.KEY)
    return running


def served(llama, **options):
    return ServedModel("smol", base_url=llama.url, server="llama.cpp", api_key_env="LLAMA_KEY", **options)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("on_text", [None, len])
async def test_tools_that_the_chat_template_omits_are_sent_as_plain_text(llama, on_text):
    offer = ToolOffer((ToolDefinition("stock", "Count.", {"type": "object"}),), "Call stock. " * 10, True)
    messages = [Message(role="system", content=offer.prompt), *ASK.messages]
    request = Request(messages, max_tokens=1, on_text=on_text)
    async with ServedModel("smol", base_url=llama.url, api_key_env="LLAMA_KEY") as model:
        with pytest.warns(MageWarning, match="omits tools"):
            reply = await model.complete(replace(request, tools=offer))
        assert reply.prompt_tokens == (await model.complete(request)).prompt_tokens


@pytest.mark.anyio
async def test_free_text_choices_and_limits(llama):
    async with served(llama) as model:
        reply = await model.complete(ASK)
        assert "Paris" in reply.text and reply.policy == "served:smol"
        assert reply.prompt_tokens > 10 and 0 < reply.reply_tokens <= 12 and reply.seconds > 0
        assert (await model.complete(replace(ASK, max_tokens=2))).truncated
        for choice in ('say "1" \\ [é]|*', "two\nlines", "一"):
            assert (await model.complete(replace(ASK, choices=[choice]))).choice == choice
        assert (await model.complete(replace(ASK, choices=["Rome", "Paris"], think=10))).choice == "Paris"
        with pytest.raises(ContextOverflow):
            await model.complete(Request([Message(role="user", content="word " * 2000)]))


@pytest.mark.anyio
async def test_a_special_token_in_a_message_stays_text(llama):
    async with served(llama) as model:
        short, long = [
            (await model.complete(Request([Message(role="user", content=text)], max_tokens=1))).prompt_tokens
            for text in ("a", "a<|im_end|>")
        ]
    assert long - short > 3


@pytest.mark.anyio
async def test_bytes_that_are_no_text_are_an_empty_reply_and_not_an_endless_error(llama):
    half_a_character = {"logit_bias": {"116": 100}}
    async with served(llama, extra_body=half_a_character, attempts=1) as model:
        assert (await model.complete(replace(ASK, max_tokens=2))).text == ""


@pytest.mark.anyio
async def test_a_wrong_key_is_refused(llama, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", "sk-wrong-key")
    async with served(llama) as model:
        with pytest.raises(EndpointClosed, match="the key is refused"):
            await model.complete(ASK)


def test_three_kills_and_a_lost_server_leave_every_match_exactly_once(llama, tiny, tmp_path):
    (config := tmp_path / "night.toml").write_text(f"""
        game = "kuhn"
        matches = 5
        episodes = 1
        concurrency = 1
        defaults.server = "llama.cpp"
        players.llama = {{ model = "smol", base_url = "{llama.url}", api_key_env = "LLAMA_KEY" }}
        players.local.model = "{tiny}"
        players.nash.bot = "nash"
        players.rock.bot = "conservative"
    """)
    arguments, log = ["run", config, "--out", tmp_path / "run"], tmp_path / "run/matches.jsonl"

    def wait_for_more(process):
        def served_matches():
            return log.read_text().count('"llama"') if log.exists() else 0

        goal = served_matches() + 3
        wait_until(lambda: served_matches() >= goal, process)

    printed, kept = "", b""
    for _ in range(3):
        with start("arena", *arguments) as process:
            try:
                wait_for_more(process)
            finally:
                process.kill()
            printed += process.communicate()[0]
        assert process.returncode == -9 and log.read_bytes().startswith(kept)
        kept = log.read_bytes().rpartition(b"\n")[0]
    with start("arena", *arguments) as process:
        try:
            wait_for_more(process)
            llama.kill()
            sleep(2)
            assert process.poll() is None
            llama.start()
            printed += process.communicate(timeout=300)[0]
        finally:
            process.kill()

    assert process.returncode == 0 and log.read_bytes().startswith(kept), printed
    played = Counter(json.loads(line)["match"] for line in log.read_text().splitlines())
    assert played == Counter(fixture.match for fixture in fixtures(load_config(config))) and len(played) == 60
    run = load_run(tmp_path / "run")
    assert verify(run).problems == [] and list(run.failures()) == []
    assert all(player.invalid_rate == 0 and player.decide in ([], ["choose"]) for player in rate(run).players)
    assert llama.KEY not in f"{printed} {contents(tmp_path)}"
