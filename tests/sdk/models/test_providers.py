"""Each provider's address, key and fields, against stand-ins that refuse what it refuses."""

import json
from dataclasses import replace

import anyio
import pytest

from mage_sdk import (
    Agent,
    MageError,
    MageWarning,
    Message,
    MetaEpisode,
    ModelError,
    Request,
    ServedModel,
    load_agent,
)
from tests.support import dialects
from tests.support.providers import PROVIDERS, mock_providers
from tests.support.server import completion, error

pytestmark = pytest.mark.anyio

HELLO = Request([Message(role="user", content="Hello")], seed=3)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def sent(monkeypatch):
    return mock_providers(monkeypatch)


async def ask(request=HELLO, **options):
    async with ServedModel("m", **options) as model:
        return await model.complete(request)


async def play(model, **settings):
    async with model:
        return await MetaEpisode("kuhn", [Agent(model, **settings), "nash"]).run()


@pytest.mark.parametrize("kind", PROVIDERS)
async def test_a_provider_is_asked_rightly_by_its_name_or_its_address_alone(sent, kind):
    await ask(server=kind)
    await ask(base_url=PROVIDERS[kind][0] + "/")
    by_name, by_address = sent
    assert (by_name.url, by_name.content) == (by_address.url, by_address.content)


@pytest.mark.parametrize("kind", sorted(PROVIDERS.keys() - {"openai"}))
def test_an_address_alone_does_not_change_how_a_stored_player_moves(sent, kind):
    assert not ServedModel("m", base_url=PROVIDERS[kind][0]).chooses
    assert ServedModel("m", server=kind).chooses == (kind in ("azure", "gemini", "mistral"))


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        ("http://127.0.0.1:1/v1", "anthropic"),
        ("http://api.anthropic.com/v1", "anthropic"),
        ("https://api.anthropic.com:8443/v1", None),
        ("https://api.anthropic.com.example.test/v1", "anthropic"),
        ("https://example.test/api.mistral.ai/v1", None),
        ("https://notopenrouter.ai.test/api/v1", "openrouter"),
        ("https://mine.openai.azure.com.example.test/openai/v1", "azure"),
    ],
)
async def test_a_usual_key_goes_to_no_other_address_unless_it_is_named(sent, address, kind):
    for variable in (None, "ANTHROPIC_API_KEY"):
        with pytest.raises(ModelError, match="404"):
            await ask(base_url=address, server=kind, api_key_env=variable)
    assert ["secret-of" in str(request.headers.raw) for request in sent] == [False, True]


async def test_the_key_follows_the_address_and_not_the_kind(sent, monkeypatch):
    await ask(base_url=PROVIDERS["openai"][0], server="gemini")
    assert {(r.url.host, r.headers["authorization"]) for r in sent} == {
        ("api.openai.com", "Bearer secret-of-openai")
    }
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://example.test/openai/v1/")
    with pytest.raises(ModelError, match="404"):
        await ask(server="azure")
    assert sent[-1].url == "https://example.test/openai/v1/chat/completions"
    assert "secret-of" not in str(sent[-1].headers.raw)


@pytest.mark.parametrize("kind", PROVIDERS)
async def test_behind_a_proxy_a_named_provider_is_never_refused(server, kind):
    server.answer = getattr(dialects, kind)
    transcript = await play(ServedModel("m", base_url=server.url, server=kind))
    assert all(call.valid for call in transcript.calls) and len(server.requests) == len(transcript.calls)


@pytest.mark.parametrize(
    ("kind", "dropped"),
    [("anthropic", ["temperature", "top_p"]), ("gemini", ["seed"]), ("mistral", ["seed"])],
)
async def test_behind_a_proxy_an_optional_field_that_is_refused_is_dropped_once(server, kind, dropped):
    server.answer = getattr(dialects, kind)
    with pytest.warns(MageWarning) as warned:
        transcript = await play(ServedModel("m", base_url=server.url, attempts=1))
    assert all(call.valid for call in transcript.calls) and len(server.requests) == len(transcript.calls) + 1
    assert len(warned) == len(dropped)
    assert all(f"refuses the field {key}," in str(w.message) for key, w in zip(dropped, warned, strict=True))


async def test_requests_that_are_refused_together_all_go_on(server):
    server.answer = dialects.gemini
    with pytest.warns(MageWarning) as warned:
        async with (
            ServedModel("m", base_url=server.url, attempts=1) as model,
            anyio.create_task_group() as tasks,
        ):
            for _ in range(6):
                tasks.start_soon(model.complete, HELLO)
    assert len(warned) == 1 and sum("seed" not in body for body in server.requests) == 6


async def test_a_field_that_the_user_chose_is_never_dropped(server):
    server.answer = dialects.anthropic
    async with ServedModel("m", base_url=server.url) as model:
        with pytest.warns(MageWarning):
            await model.complete(HELLO)
        await model.complete(replace(HELLO, temperature=0.3))
        assert server.requests[-1]["temperature"] == 0.3
        with pytest.raises(ModelError, match="cannot both be specified"):
            await model.complete(replace(HELLO, temperature=0.3, top_p=0.9))
    server.answer = dialects.gemini
    with pytest.raises(ModelError, match="seed"):
        await ask(base_url=server.url, extra_body={"seed": 1})


async def test_a_refusal_that_echoes_the_request_drops_nothing(server):
    server.answer = lambda body: (422, {"detail": [{"msg": "Field required", "input": body}]}, {})
    with pytest.raises(ModelError, match="Field required"):
        await ask(base_url=server.url)
    assert len(server.requests) == 1


async def test_a_value_that_a_provider_takes_by_itself_is_not_sent(sent):
    await ask(server="anthropic")
    await ask(replace(HELLO, temperature=0), server="anthropic")
    await ask(replace(HELLO, temperature=0), server="mistral")
    plain, greedy, mistral = (json.loads(request.content) for request in sent)
    assert plain.keys() == {"model", "messages", "max_tokens"} and greedy == plain | {"temperature": 0}
    assert (mistral["top_p"], mistral["random_seed"]) == (1, 3)


@pytest.mark.parametrize("kind", PROVIDERS)
async def test_thinking_is_switched_in_the_words_of_the_provider_at_the_address(sent, kind):
    request = replace(HELLO, max_tokens=2000)
    off, on = [await ask(replace(request, thinking=t), base_url=PROVIDERS[kind][0]) for t in (False, True)]
    assert sent[0].content != sent[1].content and not any(b"chat_template" in r.content for r in sent)
    assert on.text == ("<think>hmm</think>" if kind in ("mistral", "openrouter") else "") + off.text


async def test_an_unknown_server_keeps_the_templates_switch_only_if_it_takes_it(server):
    request = replace(HELLO, thinking=False, seed=None)
    server.answer = dialects.vllm
    assert "<think>" not in (await ask(request, base_url=server.url)).text
    server.answer = dialects.mistral
    with pytest.warns(MageWarning, match="refuses the field chat_template_kwargs"):
        assert (await ask(request, base_url=server.url)).text == "bet"
    server.answer_in_turn(error(400, "'reasoning_effort' does not support 'none' with this model."))
    with pytest.raises(ModelError, match="reasoning_effort"):
        await ask(request, base_url=server.url, server="openai")


@pytest.mark.parametrize("kind", ["anthropic", "gemini", "mistral"])
@pytest.mark.parametrize("nothing", [None, " \n"])
async def test_play_goes_on_after_an_empty_reply(server, kind, nothing):
    strict = getattr(dialects, kind)
    server.answer = lambda body: strict(body) if server.requests[1:] else completion(nothing)
    transcript = await play(ServedModel("m", base_url=server.url, server=kind), decide="generate")
    assert [call.fault for call in transcript.calls[:2]] == ["it is empty", None]


@pytest.mark.parametrize("kind", ["openai", "azure"])
async def test_any_choice_can_be_chosen_under_a_strict_schema(server, kind):
    choices = [
        'say "hi"',
        "say \N{FULLWIDTH QUOTATION MARK}hi\N{FULLWIDTH QUOTATION MARK}",
        "a\nb",
        "a b",
        "\t\\",
    ]

    def take_the_next(body):
        if (refusal := dialects.openai(body))[0] != 200:
            return refusal
        labels = body["response_format"]["json_schema"]["schema"]["properties"]["action"]["enum"]
        return completion(json.dumps({"action": labels[len(server.requests) - 1]}))

    server.answer = take_the_next
    request = replace(HELLO, choices=[*choices, "bet"])
    for choice in choices:
        reply = await ask(request, base_url=server.url, server=kind)
        assert reply.choice == reply.text == choice


async def test_a_404_says_how_the_address_usually_ends(server):
    with pytest.raises(ModelError, match=r"404 page not found; base_url usually ends in /v1$"):
        await ask(base_url=server.url.removesuffix("/v1"))
    server.answer_in_turn(error(404, "no such model"))
    with pytest.raises(ModelError, match=r"no such model$"):
        await ask(base_url=server.url)


async def test_a_404_from_a_provider_gives_its_own_path(sent):
    with pytest.raises(ModelError, match=r"usually ends in /v1beta/openai$"):
        await ask(base_url="https://generativelanguage.googleapis.com/v1")


@pytest.mark.parametrize(
    "options", [{"server": "vllm"}, {"server": "sglang"}, {"server": "llama.cpp"}, {"base_url": None}]
)
async def test_a_missing_base_url_does_not_fall_back_to_openai(sent, options):
    with pytest.raises(MageError, match=r"base_url (is required|must be an address)"):
        await ask(**options)
    assert sent == []


async def test_headers_are_read_from_the_environment_and_redacted(server, monkeypatch):
    monkeypatch.setenv("WORKSPACE", "wrkspc_secret")
    monkeypatch.setenv("GATEWAY", "Basic gateway-secret")
    header_env = {"anthropic-workspace-id": "WORKSPACE", "authorization": "GATEWAY"}
    server.answer_in_turn(
        completion("gateway-secret"), error(400, "wrkspc_secret: bad credential gateway-secret")
    )
    assert (await ask(base_url=server.url, header_env=header_env)).text == "[key]"
    assert server.headers[0]["anthropic-workspace-id"] == "wrkspc_secret"
    assert server.headers[0].get_all("authorization") == ["Basic gateway-secret"]
    with pytest.raises(ModelError, match=r"\[key\]: bad credential \[key\]$"):
        await ask(base_url=server.url, header_env=header_env)
    with pytest.raises(MageError, match=r"^header_env.x-key names a variable, which is not set$"):
        await ask(base_url=server.url, header_env={"x-key": "sk-secret"})


async def test_a_header_that_is_no_credential_does_not_change_a_reply(server, monkeypatch):
    monkeypatch.setenv("TITLE", "Acme Bicycles")
    server.answer_in_turn(completion("Welcome to Acme Bicycles. Bicycles are here."))
    reply = await ask(base_url=server.url, header_env={"X-Title": "TITLE"})
    assert reply.text == "Welcome to Acme Bicycles. Bicycles are here."


async def test_thinking_is_disabled_in_the_form_that_claude_names(server, waits):
    rejection = error(400, 'To turn thinking off on this model, send "thinking": {"type": "between_tools"}')
    server.answer_in_turn(rejection, completion("Hi"))
    await ask(replace(HELLO, thinking=False), base_url=server.url, server="anthropic")
    assert [body["thinking"]["type"] for body in server.requests] == ["disabled", "between_tools"]


@pytest.mark.parametrize(("thinking", "type_"), [(True, "enabled"), (False, "disabled")])
async def test_an_unsupported_thinking_setting_is_one_error_that_names_it(server, thinking, type_):
    advice = 'Use "thinking.type.adaptive" and "output_config.effort" to control thinking behavior.'
    server.answer_in_turn(error(400, f'"thinking.type.{type_}" is not supported for this model. {advice}'))
    with pytest.raises(ModelError, match=f"thinking = {str(thinking).lower()} is not available .* unset"):
        await ask(replace(HELLO, thinking=thinking), base_url=server.url, server="anthropic")
    assert len(server.requests) == 1


async def test_settings_that_a_server_would_ignore_are_reported(server):
    with pytest.raises(MageError, match=r"temperature must be at most 1 for anthropic, got 1\.5"):
        await ask(replace(HELLO, temperature=1.5), base_url=server.url, server="anthropic")
    server.answer_in_turn(completion("Hi", reasoning_content="Hm."))
    with pytest.warns(MageWarning, match="thinking = false has no effect"):
        await ask(replace(HELLO, thinking=False), base_url=server.url)
    with pytest.warns(MageWarning, match="think = 64 has no effect"):
        Agent(ServedModel("m", base_url=server.url), think=64)


@pytest.mark.parametrize(("max_concurrency", "expected"), [(None, 4), (1000, 1000)])
def test_an_explicit_max_concurrency_replaces_the_default_of_ollama(max_concurrency, expected):
    assert (
        ServedModel("m", server="ollama", max_concurrency=max_concurrency)._endpoint.throttle.limit
        == expected
    )


@pytest.mark.parametrize(
    ("count", "width", "is_strict"), [(1000, 4, True), (1001, 4, False), (300, 60, False)]
)
async def test_more_actions_than_a_strict_schema_allows_are_checked_here(server, count, width, is_strict):
    actions = [f"{number:0{width}}" for number in range(count)]
    server.answer_in_turn(*(completion(json.dumps({"action": action})) for action in ("other", actions[-1])))
    async with ServedModel("m", base_url=server.url, server="openai") as model:
        assert (await Agent(model).player().act("Go.", actions)).action == actions[-1]
    assert [body["response_format"]["json_schema"]["strict"] for body in server.requests] == [is_strict] * 2


async def test_a_saved_agent_cannot_choose_which_variable_is_sent_as_a_header(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "private-value")
    served = {"base_url": server.url, "header_env": {"x-id": "PRIVATE"}}
    saved = {"format": 2, "base_model": "m", "tune": "none", "settings": {}, "served": served}
    (tmp_path / "agent.json").write_text(json.dumps(saved))
    for given in ({}, {"base_url": server.url}, {"header_env": served["header_env"]}):
        async with load_agent(tmp_path, **given) as agent:
            await agent.model.complete(HELLO)
    assert [headers["x-id"] for headers in server.headers] == [None, None, "private-value"]
