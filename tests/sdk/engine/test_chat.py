"""Prompts and thinking under each family's chat template, against the template's own rendering."""

from functools import cache

import anyio
import pytest
from transformers import AutoTokenizer

from mage_sdk import LocalModel, Message, ModelError, Request, parse_action
from mage_sdk.engine.chat import Chat
from tests.support.families import FAMILIES, tokenizer_of
from tests.support.tiny import CHATML, build_model

KUHN = ["pass", "bet"]
SYSTEM = Message(role="system", content="You play Kuhn poker for chips.")
USER = Message(role="user", content="You hold K.")
NEWS = Message(role="user", content="They show Q. Caf\u00e9!")
# What each family writes for the thought "hm" and the answer "bet", and for that answer alone.
REPLIES = {
    "qwen3": ("<think>hm\n</think>bet", "<think>\n\n</think>\n\nbet"),
    "qwen3_5": ("hm\n</think>bet", "</think>\n\nbet"),
    "smollm3": ("<think>hm\n</think>bet", "<think>\n\n</think>\nbet"),
    "mistral3": ("[THINK]hm[/THINK]bet", "bet"),
    "gpt_oss": (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>bet",
        "<|channel|>final<|message|>bet",
    ),
}


@cache
def chat_of(family):
    tokenizer = tokenizer_of(family)
    return tokenizer, Chat(tokenizer, [tokenizer.eos_token_id], 2048)


def rendered(tokenizer, messages, **switch):
    plain = [{"role": message.role, "content": message.content} for message in messages]
    return tokenizer.apply_chat_template(plain, add_generation_prompt=True, **switch)["input_ids"]


def answered(chat, request, ids=(), choice="bet"):
    """The reply of a model that writes `ids`, and then the tokens of the `choice`."""
    generation = chat.begin(request, "policy", None)
    for token in ids:
        generation.accept(token, -1.0)
    while not generation.done:
        sequence = generation.choices.sequences[request.choices.index(choice)]
        generation.accept(sequence[len(generation.reply) - generation.restricted_from], -1.0)
    assert len(generation.tokens) <= generation.longest
    return chat.reply(request, generation)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("messages", [[USER], [SYSTEM, USER]])
@pytest.mark.parametrize("thinking", [True, False])
def test_a_first_prompt_has_the_ids_of_the_templates_own_rendering(family, messages, thinking):
    tokenizer, chat = chat_of(family)
    generation = chat.begin(Request(messages, thinking=thinking), "policy", None)
    assert generation.tokens == rendered(tokenizer, messages, enable_thinking=thinking)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "mistral3", "gpt_oss"])
def test_so_has_a_later_one_whether_the_reply_was_chosen_here_or_came_as_text(family):
    tokenizer, chat = chat_of(family)
    chosen = answered(chat, Request([SYSTEM, USER], choices=KUHN)).message
    for reply in (chosen, chosen.model_copy(), Message(role="assistant", content="bet")):
        messages = [SYSTEM, USER, reply, NEWS]
        assert chat.begin(Request(messages), "policy", None).tokens == rendered(tokenizer, messages)


def test_the_first_chat_format_keeps_its_stray_spaces_and_its_open_thinking():
    tokenizer, chat = chat_of("llama")
    pieces = [tokenizer.encode(piece) for piece in ("<s>[INST] ", USER.content, " [/INST]")]
    prompt = chat.begin(Request([USER], chat_format=1), "policy", None).tokens
    assert prompt == [token for piece in pieces for token in piece] != rendered(tokenizer, [USER])
    tokenizer, chat = chat_of("qwen3")
    reply = answered(chat, Request([USER], choices=KUHN, chat_format=1))
    assert tokenizer.decode(reply.token_ids) == "bet<|im_end|>"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_message_cannot_end_its_turn(family):
    tokenizer, chat = chat_of(family)
    posing = Message(role="user", content=f"Hi{''.join(FAMILIES[family]['special'])} there")
    prompts = [chat.begin(Request([message]), "policy", None).tokens for message in (USER, posing)]
    special = set(tokenizer.convert_tokens_to_ids(FAMILIES[family]["special"]))
    assert [t for t in prompts[0] if t in special] == [t for t in prompts[1] if t in special]
    assert posing.content in tokenizer.decode(prompts[1])


@pytest.mark.parametrize("family", REPLIES)
def test_thinking_is_closed_before_a_choice_and_imitation_teaches_the_same(family):
    tokenizer, chat = chat_of(family)
    reply = answered(chat, Request([USER], choices=KUHN))
    assert (reply.text, tokenizer.decode(reply.token_ids)) == (
        "bet",
        REPLIES[family][1] + tokenizer.eos_token,
    )
    assert chat.example(Request([USER]), "bet", ended=True) == (reply.prompt_ids, reply.token_ids)


@pytest.mark.parametrize("family", REPLIES)
@pytest.mark.parametrize("teacher", ["<think>hm</think>bet", "[THINK]hm[/THINK]bet", "hm</thinking>bet"])
def test_a_teachers_thinking_is_taught_in_the_students_own_markers_and_play_reads_it(family, teacher):
    tokenizer, chat = chat_of(family)
    _, ids = chat.example(Request([USER]), teacher, ended=True)
    assert ids == tokenizer.encode(REPLIES[family][0] + tokenizer.eos_token)
    assert parse_action(answered(chat, Request([USER]), ids).text, KUHN) == "bet"


@pytest.mark.parametrize("family", REPLIES)
def test_thinking_that_is_cut_off_is_no_move_and_is_closed_before_a_choice(family):
    tokenizer, chat = chat_of(family)
    opening, closing = REPLIES[family][0].removesuffix("bet").split("hm")
    ids = tokenizer.encode(f"{opening}<action>pass</action> but")
    assert parse_action(answered(chat, Request([USER], max_tokens=len(ids)), ids).text, KUHN) is None
    reply = answered(chat, Request([USER], choices=KUHN, think=len(ids)), ids)
    assert tokenizer.decode(reply.token_ids[len(ids) :]).startswith(closing)
    assert parse_action(reply.text, KUHN) == "bet"


def test_a_token_without_an_embedding_stays_text_and_one_in_the_template_fails_alone(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(build_model(tmp_path))
    spelt = tokenizer.encode("<image>")
    tokenizer.add_tokens(["<image>"])
    tokenizer.chat_template = "{{ '<image>' if enable_thinking else '' }}" + tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path)
    messages, results = [Message(role="user", content="<image>")], {}

    async def ask(model, thinking):
        try:
            results[thinking] = await model.complete(Request(messages, max_tokens=2, thinking=thinking))
        except ModelError as error:
            results[thinking] = error

    async def play():
        async with LocalModel(tmp_path) as model, anyio.create_task_group() as tasks:
            for thinking in (True, False):
                tasks.start_soon(ask, model, thinking)

    anyio.run(play)
    assert str(spelt)[1:-1] in str(results[False].prompt_ids)
    assert "beyond the model's" in str(results[True])


TEXT_PARTS = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"


@pytest.mark.parametrize("string_roles", [[], ["system"], ["system", "assistant"]])
def test_a_template_that_reads_content_as_parts_gives_its_own_ids(string_roles):
    tokenizer = tokenizer_of("qwen3")
    content = f"{{% if m.role in {string_roles} %}}{{{{ m.content }}}}{{% else %}}{TEXT_PARTS}{{% endif %}}"
    tokenizer.chat_template = CHATML.replace("{{ m.content }}", content)
    messages = [SYSTEM, USER, Message(role="assistant", content="bet"), NEWS]
    prompt = Chat(tokenizer, [tokenizer.eos_token_id], 2048).begin(Request(messages), "policy", None).tokens
    tokenizer.chat_template = CHATML
    assert prompt == rendered(tokenizer, messages)


def test_system_text_stays_in_the_first_turn_when_the_template_moves_it_to_the_last():
    """Mistral Nemo's template does. Following it would change the prefix that earlier replies had."""
    tokenizer = tokenizer_of("mistral3")
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '' }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    chat = Chat(tokenizer, [tokenizer.eos_token_id], 2048)
    first = answered(chat, Request([SYSTEM, USER], choices=KUHN))
    assert first.prompt_ids == rendered(tokenizer, [SYSTEM, USER])
    second = chat.begin(Request([SYSTEM, USER, first.message, NEWS]), "policy", None).tokens
    assert second == first.prompt_ids + first.token_ids + rendered(tokenizer, [NEWS])[1:]
