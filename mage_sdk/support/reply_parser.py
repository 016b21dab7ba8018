"""The incremental parser of model output, for complete and streamed replies.

A reply is zero or more thinking blocks and then an answer, which may contain tool calls. A marker is plain
text inside a JSON string, a function's parameter, Markdown code, or a sentence that only mentions it.

The parser is a state machine. It takes a transition only once no later input can change it, so the result
does not depend on where the chunks of a stream end. It backtracks only to a quote or a backtick that turns
out to have no closing delimiter, which costs a constant number of passes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mage_sdk.support.markers import (
    CALL_TAGS,
    CLOSE_CALL,
    CLOSE_RESPONSE,
    FAMILIES,
    OPEN_CALL,
    OPEN_FUNCTION,
    OPEN_RESPONSE,
    Markers,
)

MAX_MARKER_LENGTH = 128
"""No pattern below matches, or looks ahead, more characters than this."""

_FINAL_CHANNEL = "<|channel|>final"
"""gpt-oss may name its answer's format between this and `<|message|>`."""
_FORMAT_NAME = r"(?: ?<\|constrain\|>\w{1,32})?"
_FLAGS = re.IGNORECASE | re.ASCII


def _build_pattern(*markers: str) -> re.Pattern[str]:
    stem = re.escape(_FINAL_CHANNEL)
    return re.compile("|".join(map(re.escape, markers)).replace(stem, stem + _FORMAT_NAME), _FLAGS)


_FAMILY_BY_OPENING = {family.opening.lower(): family for family in FAMILIES}
_CLOSING_BY_FAMILY = {family: _build_pattern(family.closing) for family in FAMILIES}
_MARKERS = (
    *(marker for family in FAMILIES for marker in (family.opening, family.closing)),
    *(*CALL_TAGS, OPEN_FUNCTION, OPEN_RESPONSE, CLOSE_RESPONSE),
)
_MARKER = _build_pattern(*_MARKERS)
_MARKER_PREFIXES = frozenset(marker[:end].lower() for marker in _MARKERS for end in range(1, len(marker)))
_MARKERS_WITH_LOOKAHEAD = (OPEN_CALL, OPEN_FUNCTION, _FINAL_CHANNEL)

_NON_SPACE = re.compile(r"\S")
_MARKER_STEMS = "|".join(sorted({re.escape(marker[1:3]) for marker in _MARKERS if marker[0] == "<"}))
_ANSWER_TOKEN = re.compile(
    rf"""[<\u25c1{{}}\[\]"'`](?:(?<=`)`{{0,15}}|(?<!<)|(?=(?i:{_MARKER_STEMS})|.?\Z))"""
)
"""Matches a bracket, a quote, a run of backticks, or the first character of what may be a marker."""
_STRING_TOKEN = re.compile(r"""\\.?|["'\n]""", re.DOTALL)
_STRING_END = re.compile(r"\s{0,32}(?:[,:\]}]|(?P<end_of_text>\Z))")
"""Matches what follows the closing quote of a JSON string."""
_CODE_TOKEN = re.compile(r"`{1,16}|\n")
_FUNCTION_NAME = rf"{OPEN_FUNCTION}[^<>\s]{{1,64}}>"
_FUNCTION_START = re.compile(_FUNCTION_NAME)
_FUNCTION_END = re.compile(rf"(?:</parameter>|{_FUNCTION_NAME})\s{{0,32}}</function>")
_CALL_BODY_START = re.compile(rf"\s{{0,32}}(?:\{{|{OPEN_FUNCTION})")
_AFTER_SPACE = re.compile(r"""(?<= )|(?<= ["'(\u201c])|(?<= \*\*)""")
_INSIDE_SENTENCE = re.compile(r"""(?<=[\w,] )|(?<= ["'(\u201c])""")
_BLOCK_BOUNDARY = re.compile(r"(?<=\n)|(?<=[.!?] )(?![^>\]\u25b7]{1,32}+. )")
"""Matches at a marker that starts a line, or follows a sentence and is not the first word of the next."""
_SAME_LINE_TEXT = re.compile(r" {0,32}[^\s<]")


@dataclass(slots=True)
class CallSpan:
    """The indexes of one tool call in a reply."""

    start: int
    body_start: int
    body_end: int | None = None
    end: int | None = None
    """None, like `body_end`, while the call is unclosed."""


class ReplyParser:
    """Parses one reply, in time linear in its length.

    Attributes:
        text: The reply so far.
        calls: The tool calls in the answer. Only the last may be unclosed.
        unclosed: The markers of the thinking block that is open at the end of `text`, if any.
    """

    def __init__(self) -> None:
        self.text = ""
        self.calls: list[CallSpan] = []
        self.unclosed: Markers | None = None
        self._is_final = False
        self._thoughts: list[str] = []
        self._index = 0
        """The first character that has not been consumed."""
        self._section_start = 0
        """Where the open thinking block's content, or else the answer, starts."""
        self._answer_end = 0
        self._state: Callable[[ReplyParser], bool] = ReplyParser._scan_start
        """Consumes input, and returns False once it needs more."""
        self._has_response_marker = False
        self._bracket_depth = 0
        self._delimiter = ""
        """The quote or the backticks that opened the current string or code."""
        self._delimiter_end = 0
        self._unpaired_openings: dict[Markers, int] = {}
        """The index of each family's opening marker that the answer has mentioned, and not closed."""
        self._paired_spans: list[tuple[int, int]] = []

    def update(self, text: str, *, is_final: bool = False) -> None:
        """Continue parsing with `text`, which must start with the previous `text`."""
        self.text, self._is_final = text, is_final
        while self._state(self):
            pass
        self._answer_end = self._index if is_final else max(self._answer_end, self._find_settled_end())
        if is_final and self._unpaired_openings:
            for start in self._list_unclosed_starts():
                self._discard_calls(start)

    @property
    def thought(self) -> str | None:
        """The content of all thinking blocks, or None if there is no block."""
        thoughts = [*self._thoughts, self.text[self._section_start :]] if self.unclosed else self._thoughts
        return "".join(thoughts) if thoughts else None

    @property
    def answer(self) -> str:
        """The text after the thinking, without a suffix that more input could turn into a marker."""
        return "" if self.unclosed else self.text[self._section_start : self._answer_end]

    @property
    def answer_before_calls(self) -> str:
        return self.text[self._section_start : self.calls[0].start] if self.calls else self.answer

    @property
    def inline_thinking(self) -> list[tuple[int, int]]:
        """The spans of `text` between thinking markers in the answer. They are text, but state no move."""
        return [*self._paired_spans, *((start, len(self.text)) for start in self._list_unclosed_starts())]

    @property
    def inline_thinking_blocks(self) -> list[tuple[int, int]]:
        """The spans of `inline_thinking` that are not part of a sentence."""
        return [span for span in self.inline_thinking if not _INSIDE_SENTENCE.match(self.text, span[0])]

    def _find_settled_end(self) -> int:
        """Return the current index, or that of an earlier marker which backtracking would reach."""
        if self._state in (ReplyParser._scan_string, ReplyParser._scan_code_span):
            start = max(self._answer_end, self._delimiter_end)
            for token in _ANSWER_TOKEN.finditer(self.text, start, self._index):
                if _MARKER.match(self.text, token.start()) or self._needs_lookahead(token.start()):
                    return token.start()
        return self._index

    def _list_unclosed_starts(self) -> list[int]:
        """Return the index of each unclosed opening marker that is not only a mention."""
        return [i for i in self._unpaired_openings.values() if _BLOCK_BOUNDARY.match(self.text, i)]

    def _scan_start(self) -> bool:
        """Scan before the answer's first character, which is the only position where thinking can open."""
        if not (token := self._search(_NON_SPACE)) or self._needs_lookahead(self._index):
            return False
        marker = _MARKER.match(self.text, self._index)
        name = marker[0].lower() if marker else ""
        if family := _FAMILY_BY_OPENING.get(name):
            self.unclosed, self._state = family, ReplyParser._scan_thinking
            self._section_start = self._index = self._index + len(name)
        elif name == OPEN_RESPONSE.lower():
            self._has_response_marker = True
            self._section_start = self._index = self._index + len(name)
        elif token[0] == '"':
            self._open_delimited(token, ReplyParser._scan_string)
        else:
            self._state = ReplyParser._scan_answer
        return True

    def _scan_thinking(self) -> bool:
        assert self.unclosed
        if closing := self._search_terminator(_CLOSING_BY_FAMILY[self.unclosed]):
            self._close_thinking(closing, self.unclosed.before_closing)
        return closing is not None

    def _scan_answer(self) -> bool:
        if not (token := self._search(_ANSWER_TOKEN)) or self._needs_lookahead(self._index):
            return False
        character = token[0][0]
        if marker := _MARKER.match(self.text, self._index):
            if self._is_at_end(marker):  # `_BLOCK_BOUNDARY` reads the next character
                return False
            self._consume_marker(marker)
        elif character == "`":
            if self._is_at_end(token):
                return False
            is_fence = len(token[0]) >= 3 and (
                self._is_at_line_start() or self._get_previous_character() in ":.>"
            )
            self._open_delimited(token, ReplyParser._scan_fence if is_fence else ReplyParser._scan_code_span)
        elif character in "\"'" and self._bracket_depth and self._get_previous_character() in "{[,:":
            self._open_delimited(token, ReplyParser._scan_string)
        else:
            self._bracket_depth = max(self._bracket_depth + (character in "{[") - (character in "}]"), 0)
            self._index += 1
        return True

    def _scan_string(self) -> bool:
        if not (token := self._search(_STRING_TOKEN)):
            return self._is_final and not self._is_in_call() and self._backtrack()
        if token[0] == self._delimiter:
            ending = _STRING_END.match(self.text, token.end())
            if ending and ending.lastgroup and not self._is_final:
                return False
            if not (ending or self._is_in_call()):
                return self._backtrack()
            self._state = ReplyParser._scan_answer
        elif (self._delimiter, token[0]) == ("'", "\n"):  # it was an apostrophe
            return self._backtrack()
        elif token[0] == "\\" and not self._is_final:
            return False
        self._index = token.end()
        return True

    def _scan_code_span(self) -> bool:
        if not (token := self._search(_CODE_TOKEN)) or self._is_at_end(token):
            return self._is_final and self._backtrack()
        if token[0] == "\n":
            return self._backtrack()
        self._index = token.end()
        if token[0] == self._delimiter:
            self._state = ReplyParser._scan_answer
        return True

    def _scan_fence(self) -> bool:
        """Scan a fenced code block. Its closing backticks start or end a line, so a JSON string has none."""
        if not (token := self._search(_CODE_TOKEN)) or self._is_at_end(token):
            return False
        self._index = token.end()
        if token[0].startswith(self._delimiter) and "\n" in self.text[token.start() - 1 : token.end() + 1]:
            self._state = ReplyParser._scan_answer
        return True

    def _scan_function(self) -> bool:
        """Scan a call in the XML format, whose parameter values are not escaped."""
        if closing := self._search_terminator(_FUNCTION_END):
            self._index, self._state = closing.end(), ReplyParser._scan_answer
            if self.calls[-1].body_start == self.calls[-1].start:  # it has no <tool_call> tags
                self._close_call(self._index)
        return closing is not None

    def _scan_after_call(self) -> bool:
        """Discard the last call if it is quoted: a sentence starts before it, and continues after it."""
        if _INSIDE_SENTENCE.match(self.text, self.calls[-1].start):
            if not self._is_final and len(self.text) - self._index < MAX_MARKER_LENGTH:
                return False
            if _SAME_LINE_TEXT.match(self.text, self._index):
                self.calls.pop()
        self._state = ReplyParser._scan_answer
        return True

    def _scan_nothing(self) -> bool:
        return False

    def _consume_marker(self, marker: re.Match[str]) -> None:
        name, start = marker[0].lower(), marker.start()
        is_in_call, starts_line = self._is_in_call(), self._is_at_line_start()
        self._index = marker.end()
        if name == OPEN_CALL and (starts_line or _CALL_BODY_START.match(self.text, marker.end())):
            if is_in_call:  # the model omitted the closing tag
                self.calls[-1].body_end = self.calls[-1].end = start
            self.calls.append(CallSpan(start, marker.end()))
        elif (
            name == OPEN_FUNCTION and (is_in_call or starts_line) and _FUNCTION_START.match(self.text, start)
        ):
            if not is_in_call:
                self.calls.append(CallSpan(start, start))
            self._index, self._state = start, ReplyParser._scan_function
        elif name == CLOSE_CALL and is_in_call:
            self._close_call(start)
        elif name == CLOSE_RESPONSE.lower() and self._has_response_marker:
            self._index, self._state = start, ReplyParser._scan_nothing
        elif family := _FAMILY_BY_OPENING.get(name):
            self._unpaired_openings[family] = start
        elif family := next((f for f, closing in _CLOSING_BY_FAMILY.items() if closing.match(name)), None):
            self._consume_closing(marker, family, starts_line)

    def _consume_closing(self, marker: re.Match[str], family: Markers, starts_line: bool) -> None:
        """Handle a closing marker of thinking that occurs outside a thinking block."""
        start = marker.start()
        is_mention = _AFTER_SPACE.match(self.text, start) and not _BLOCK_BOUNDARY.match(self.text, start)
        if (opening_index := self._unpaired_openings.pop(family, None)) is not None:
            self._paired_spans.append((opening_index, marker.end()))
            self._discard_calls(opening_index)
        elif starts_line or not (self._thoughts or is_mention):
            # The chat template wrote the opening marker, or the model went on thinking after a closing one.
            self.calls, self._paired_spans, self._unpaired_openings, self._bracket_depth = [], [], {}, 0
            self._close_thinking(marker)

    def _close_thinking(self, marker: re.Match[str], suffix: str = "") -> None:
        self._thoughts.append(self.text[self._section_start : marker.start()].removesuffix(suffix))
        self._section_start = self._index = marker.end()
        self.unclosed, self._state = None, ReplyParser._scan_start

    def _close_call(self, body_end: int) -> None:
        self.calls[-1].body_end, self.calls[-1].end = body_end, self._index
        self._bracket_depth, self._state = 0, ReplyParser._scan_after_call

    def _discard_calls(self, start: int) -> None:
        while self.calls and self.calls[-1].start > start:
            self.calls.pop()

    def _open_delimited(self, token: re.Match[str], state: Callable[[ReplyParser], bool]) -> None:
        self._delimiter, self._state = token[0], state
        self._delimiter_end = self._index = token.end()

    def _backtrack(self) -> bool:
        """Rescan the text after a delimiter that opened no string or code. Return True, as a state does."""
        self._index, self._state = self._delimiter_end, ReplyParser._scan_answer
        return True

    def _search(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume the text before the next match of `pattern`, or all of it if there is no match."""
        token = pattern.search(self.text, self._index)
        self._index = token.start() if token else len(self.text)
        return token

    def _search_terminator(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Like `_search`, but leave unconsumed the suffix in which an incomplete match may start."""
        start = self._index
        if not (terminator := self._search(pattern)) and not self._is_final:
            self._index = max(start, len(self.text) - MAX_MARKER_LENGTH)
        return terminator

    def _needs_lookahead(self, index: int) -> bool:
        """Return whether more input could change which marker, if any, starts at `index`."""
        if self._is_final or len(self.text) - index >= MAX_MARKER_LENGTH:
            return False
        suffix = self.text[index:].lower()
        return suffix in _MARKER_PREFIXES or suffix.startswith(_MARKERS_WITH_LOOKAHEAD)

    def _is_in_call(self) -> bool:
        return bool(self.calls) and self.calls[-1].end is None

    def _is_at_end(self, token: re.Match[str]) -> bool:
        return not self._is_final and token.end() == len(self.text)

    def _is_at_line_start(self) -> bool:
        """Return whether only spaces precede the current index in its line, in the answer or after a call."""
        index = self._skip_backwards(" \t")
        boundary = (self.calls and self.calls[-1].end) or self._section_start
        return index <= boundary or self.text[index - 1] == "\n"

    def _get_previous_character(self) -> str:
        return self.text[self._skip_backwards(" \t\r\n") - 1]

    def _skip_backwards(self, characters: str) -> int:
        index = self._index
        while index and self.text[index - 1] in characters:
            index -= 1
        return index


def parse_reply(reply: str) -> ReplyParser:
    """Parse a complete reply."""
    parser = ReplyParser()
    parser.update(reply, is_final=True)
    return parser


def contains_marker(text: str) -> bool:
    """Return whether `text` has a marker in any position. This is cheaper than parsing it."""
    return _MARKER.search(text) is not None
