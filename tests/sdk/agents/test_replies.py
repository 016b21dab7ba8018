import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mage_sdk import Agent, FunctionModel, MageWarning, Reply, Wording, parse_action
from mage_sdk.agents.replies import read_action
from mage_sdk.support.thinking import without_thinking

KUHN = ["pass", "bet"]


@pytest.mark.parametrize(
    "reply",
    [
        "**<action> Bet </action>**",
        "<ACTION>bet.</ACTION>",
        "Action: BET",
        "Final action:\nbet",
        "Maybe <action>pass</action>? No.\nAction: bet",
        "<action>bet</action>\nAction: I chose it for the pot.",
        "I hold the King.\n**Action:** bet",
        "[bet]",
        '"bet"',
        "\u201cbet\u201d",
        '{"action": "bet"}',
        '```json\n{"why": "not pass", "action": "bet"}\n```',
        "<action>\n`bet`\n</action>",
        "I write <action> tags, so: <action>bet</action>",
        "maybe <action>pass</action></think>bet",
        r"\boxed{bet}",
        r"So $\boxed{\text{bet}}$.",
        "<answer>bet</answer>",
        r"<answer>\boxed{bet}</answer>",
        "Action\uff1abet\u3002",
        "The final answer is bet.",
        "<action>pass</action> Wait, no. Final answer: bet",
        "Action: pass. Wait, no, my action: bet",
        '{"action": "bet", "rejected": {"action": "pass"}}',
        '{"rejected": {"action": "pass"}, "Action": "bet"}',
        '{"action": "bet", "why": "not <action>pass</action> }"}',
        '{"name": "move", "arguments": {"action": "bet"}}',
        "{'action': 'bet',}",
        '"action": "bet"',
        "<action>bet</action><message>Go on. Final answer: pass</message>",
        "<action>bet</action> I wrote it between <action> and </action>.",
        "<action>bet</action> No reason to pass here.",
        "<action>bet</action>\nThe expected value is \\boxed{0.5}",
        "<action>bet</action><answer>done</answer>",
        '{"thought": "maybe <action>pass</action>", "move": "bet"}',
        '{"answer": "bet"}',
        '{"answer": "I think so. <action>bet</action>"}',
        '{"action": "bet"}\nRejected: {"action": "pass"}',
        "<action>bet</action>, not <action>pass</action>",
        '<|channel|>analysis<|message|><|channel|>final <|constrain|>json<|message|>{"action": "bet"}',
        "<action>bet</action>\n<thinking>Or <action>pass</action></thinking>",
        'So.\n<think>{"action": "bet"}</think><action>bet</action><think>{"action": "pass"}</think>',
        "I need no <think> tag. <action>bet</action>",
        '<action>bet</action> {"note": "Final answer: pass <action>pass</action>"}',
        "<|START_THINKING|>pass?<|END_THINKING|><|START_RESPONSE|>bet<|END_RESPONSE|>",
    ],
)
def test_an_action_is_read_however_it_is_dressed(reply):
    assert parse_action(reply, KUHN) == "bet"


@pytest.mark.parametrize(
    "reply",
    [
        "<think>I should <action>bet</action> because",
        "<think>bet</think>",
        "Let me see.\n<think>I should <action>bet</action> because",
        "I could pass or bet.",
        "Do not bet",
        "<action>pass or bet</action>",
        "<action>bet</action> No: <action>raise</action>",
        "<action></action>",
        "<action>bet",
        "<action>pass</action> no wait <action>b",
        "<action>pass</action> no wait <action>bet</act",
        r"<action>pass</action> Wait, \boxed{b",
        "<action>bet</action> Wait, no, I should pass.",
        "<action>bet</action> Wait, no.",
        "<action>bet</action> I changed my mind: pass",
        "<action>bet</action>\nOn reflection, pass is better.",
        "<action>pass</action>\nIf I had a king, my action: bet",
        "<action>bet</action> Final answer: raise",
        "<action>bet</action>\nAction: pass, since they hold the King",
        '{"action": "pass", "rejected": {"action": "bet"}',
        '{"rejected": {"action": "bet"}}',
        '{"action": ["bet"]}',
        "[THINK]I could <action>bet</action> but",
        "<think>a <reasoning>b</reasoning> <action>bet</action> but",
        "",
        None,
    ],
)
def test_nothing_is_guessed(reply):
    assert parse_action(reply, KUHN) is None


@pytest.mark.parametrize(
    "action",
    [
        "say Use <reasoning>why</reasoning> tags",
        "write <b>...</b>",
        "say Final answer: 3",
        'post {"action": "delete"}',
        'post {"text": "</action>"}',
        r"type \boxed{3} <answer>4</answer>",
    ],
)
def test_markers_inside_a_free_text_action_are_data(action):
    assert parse_action(f"<action>{action}</action>") == action
    assert parse_action(json.dumps({"action": f"{action}<message>hi</message>"})).startswith(f"{action}<mes")


def test_a_box_may_hold_nested_braces():
    assert parse_action(r"So \boxed{\frac{\sqrt{3}}{2}}.") == r"\frac{\sqrt{3}}{2}"


def test_the_last_action_counts():
    assert parse_action("Not <action>0</action>, that loses. <action>4</action>", list("012345678")) == "4"


def test_thinking_is_not_a_move():
    assert parse_action("<think>maybe <action>bet</action></think><action>pass</action>", KUHN) == "pass"


def test_an_action_may_begin_with_another():
    assert (
        parse_action("<action>go to desk 10</action>", ["go to desk 1", "go to desk 10"]) == "go to desk 10"
    )


def test_actions_that_differ_only_in_case_or_marks_stay_apart():
    assert parse_action("<action>Bc4.</action>", ["bc4", "Bc4"]) == "Bc4"
    assert parse_action("<action>BC4</action>", ["bc4", "Bc4"]) is None
    assert parse_action("<action>-1</action>", ["1", "2"]) is None
    assert parse_action("<action>.5</action>", ["5", "6"]) is None


def test_an_alias_counts_only_while_its_action_is_legal():
    assert parse_action("<action>Fold</action>", KUHN, {"fold": "pass"}) == "pass"
    assert parse_action("<action>fold</action>", ["bet"], {"fold": "pass"}) is None


def test_without_a_list_the_marked_text_is_the_action():
    assert parse_action("So: <action>search[Red Shoes]</action>") == "search[Red Shoes]"
    assert parse_action("I am not sure.") is None


@given(
    st.lists(st.sampled_from(["<action>", "</action>", "<think>", "</think>", "bet"]) | st.text(max_size=5))
)
def test_any_text_gives_a_legal_action_or_none(parts):
    assert parse_action("".join(parts), KUHN) in (*KUHN, None)


@pytest.mark.parametrize(
    ("reply", "actions", "action"),
    [
        ('{"action": 12.5}', ["12", "12.5"], "12.5"),
        ('{"action": 12.5}', ["12", "13"], None),
        ('{"action": 12.0}', ["12", "13"], "12"),
        ("<action>4</action>\nsince the pile mod 5 is \\boxed{3}", ["3", "4"], None),
        ('{"action": 1e3}', ["1", "3"], None),
        ('{"action": 0.50}', ["0.50", "1.00"], "0.50"),
        (r'{"action": "caf\u00e9"}', ["caf\u00e9"], "caf\u00e9"),
        (r'{"action": "say \"hello\""}', None, 'say "hello"'),
        ("<action>\uff14</action>", ["4"], "4"),
        ("<action>\u22121</action>", ["1", "-1"], "-1"),
        ("<action>2\u00b2</action>", ["4", "22"], None),
        ("<action>Bxc4</action>", ["bxc4", "e4"], None),
        ("<action>bxc4</action>", ["Bxc4+", "e4"], None),
        ("<action>Bxc4</action>", ["bxc4", "Bxc4+"], "Bxc4+"),
        ("<action>E4</action>", ["bxc4", "e4"], "e4"),
        ("<action>Qh4</action>", ["Qh4#", "O-O"], "Qh4#"),
        ("<action>0-0</action>", ["O-O-O", "O-O"], "O-O"),
        ("<action>e8Q+</action>", ["e8=Q", "e8=N"], "e8=Q"),
        ("I will write it between <action> and </action>.", None, None),
        ("As in `<action>...</action>`.", None, None),
        ("<action>and</action>", ["and", "or"], "and"),
        ("<action>look</action>\nAnswer: that is all", None, "look"),
        ("<action>look</action> Wait, no.\nAction: go north", None, "go north"),
        ("<action>look</action> Actually, go north.", None, None),
    ],
)
def test_numbers_scripts_chess_and_echoes(reply, actions, action):
    assert parse_action(reply, actions) == action


def _answering(reply, **settings):
    return Agent(FunctionModel(lambda request: reply), retries=0, **settings).player()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("text", "action"), [("Action: 1", None), ("1", None), ("2", "2"), ("<action>1</action> since", "1")]
)
async def test_a_reply_that_is_cut_off_is_not_taken_for_a_shorter_action(text, action):
    move = await _answering(Reply(text, "policy", truncated=True)).act("Go.", ["1", "12", "2"])
    assert move.action == action


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("reply", "notes"),
    [
        ("They fold often. I will put my note between <remark> and </remark>.", ("They fold often.",)),
        ("<remark>Bluff.</remark> That is between `<remark>` and `</remark>`.", ("Bluff.",)),
        (Wording.REFLECT, ()),
        ("[THINK]<remark>Bluff.</remark>[/THINK]Fold.\nOr call.", ("Fold.\nOr call.",)),
    ],
)
async def test_an_echo_of_our_instruction_is_no_note(reply, notes):
    player = _answering(reply)
    await player.end_episode(1.0)
    assert tuple(player.memory.reflections) == notes


THINKING = [
    "<think>\n@\n</think>\n\n",
    "@</think>",
    "<THINKING>@</THINKING> ",
    "<thought>@</thought>",
    "<reasoning>@</reasoning>\n",
    "<scratchpad>@</scratchpad>",
    "<mm:think>@</mm:think>",
    "[THINK]@[/THINK]",
    "<|channel|>analysis<|message|>@<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel>thought\n@<channel|>",
    "<seed:think>@</seed:think>",
    "\u25c1think\u25b7@\u25c1/think\u25b7",
]
STYLES = [
    lambda action, other: f"<action>{action}</action>",
    lambda action, other: f"**<Action>\n{action}\n</Action>**",
    lambda action, other: f"<answer>{action}</answer>",
    lambda action, other: f"$\\boxed{{{action}}}$",
    lambda action, other: f"\\[ \\boxed{{\\text{{{action}}}}} \\]",
    lambda action, other: f"Action: {action}",
    lambda action, other: f"**Final answer:** `{action}`",
    lambda action, other: f"My action\uff1a{action}",
    lambda action, other: json.dumps({"action": action, "rejected": {"action": other}}),
    lambda action, other: (
        f"```json\n{json.dumps({'not': {'action': other}, 'action': action}, indent=2)}\n```"
    ),
    lambda action, other: json.dumps({"why": f"Not <action>{other}</action>.", "action": action}),
    lambda action, other: repr({"action": action, "before": other}),
]
GAMES = [
    KUHN,
    ["1", "12", "12.5", "-1"],
    ["bxc4", "Bxc4", "O-O", "O-O-O", "Qh4#"],
    ["go to desk 1", "go to desk 10", "look"],
    ["caf\u00e9", 'say "hi"', "search[red shoes]"],
]


@st.composite
def replies(draw):
    """The actions, the one that is meant, and a reply in two parts: up to its last statement, and that."""
    actions = draw(st.sampled_from(GAMES))
    action, other, *_ = draw(st.permutations(actions))
    wrong = draw(st.sampled_from(STYLES))(other, action)
    parts = [
        draw(st.sampled_from(["", *THINKING])).replace("@", f"Maybe:\n{wrong}\nor not"),
        draw(st.sampled_from(["", f"I could go for {other} here.\n", f"{Wording.GENERATE}\n"])),
        draw(st.sampled_from(["", f"{wrong}\nWait, no.\n", f"{wrong}\nOn second thought, that loses. "])),
    ]
    return actions, action, "".join(parts), draw(st.sampled_from(STYLES))(action, other)


@settings(max_examples=1500)
@given(replies(), st.sampled_from(["", "\n", "\nThat should win.", "\n\nGood luck!"]))
def test_the_action_that_was_meant_is_read_from_a_reply_in_any_style(reply, afterwards):
    actions, action, before, statement = reply
    assert parse_action(before + statement + afterwards, actions) == action


AFTERTHOUGHTS = [
    "\nTheir best reply is $\\boxed{@}$.",
    "\nIf I held more, my action: @",
    "\n<answer>@</answer>",
    '\n{"move": "@"}',
    "\nRejected: <action>@</action>",
    "\nI changed my mind: @",
]


@settings(max_examples=500)
@given(st.sampled_from(GAMES).flatmap(st.permutations), st.sampled_from(AFTERTHOUGHTS), st.data())
def test_another_action_that_is_only_mentioned_afterwards_is_never_played(actions, afterthought, data):
    action, other, *_ = actions
    style = data.draw(st.sampled_from([*STYLES[:2], STYLES[6], *STYLES[8:]]))
    assert parse_action(style(action, other) + afterthought.replace("@", other), actions) in (action, None)


@settings(max_examples=1500)
@given(replies(), st.data())
def test_a_reply_cut_off_in_its_last_statement_never_gives_another_action(reply, data):
    actions, action, before, statement = reply
    cut = before + statement[: data.draw(st.integers(0, len(statement)))]
    assert read_action(without_thinking(cut), actions, None, truncated=True) in (action, None)


@pytest.mark.parametrize(
    "piece", ['{"a":', '{"action": "\\"', "\\boxed{", "Action: ", "<think>", "<a>  ", "\n"]
)
def test_a_long_loop_of_one_piece_is_no_action(piece):
    assert parse_action(piece * 20_000, KUHN) is None


@pytest.mark.anyio
async def test_plain_talk_names_the_setting_that_it_needs_and_no_other_invalid_reply_does():
    with pytest.warns(MageWarning, match='decide="reply"'):
        assert (await _answering("Hello! How can I help?").act("Hi")).action is None
    with warnings.catch_warnings(action="error"):
        assert (await _answering("Hello!", decide="reply").act("Hi")).action == "Hello!"
        assert (await _answering("Hello!", decide="generate").act("Hi")).action is None
        assert (await _answering("Hello!").act("Hi", KUHN)).action is None


@pytest.mark.anyio
@pytest.mark.parametrize("truncated", [False, True])
async def test_a_whole_reply_says_whether_it_was_cut_short(truncated):
    model = FunctionModel(lambda request: Reply("I can go down to 9", "mine", truncated=truncated))
    move = await Agent(model, decide="reply").player("Sell a bell.").act("How much?")
    assert (move.action, move.truncated) == ("I can go down to 9", truncated)
