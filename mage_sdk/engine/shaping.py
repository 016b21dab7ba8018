"""Shapes a reply that is not all free text: which tokens are forced, and what it then reads as."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mage_sdk.engine.codec import Codec
from mage_sdk.engine.scheduling.choices import Choices, TokenIds, choices_of
from mage_sdk.engine.scheduling.generation import Generation
from mage_sdk.engine.scheduling.lead import Lead
from mage_sdk.engine.template import Template
from mage_sdk.messages import Request
from mage_sdk.support.markers import FAMILIES, Markers
from mage_sdk.support.thinking import split_thinking


@dataclass(frozen=True)
class Shaper:
    """Holds replies to choices, or leads them into tags, under one chat template."""

    template: Template
    codec: Codec
    end_tokens: Collection[int]
    end_token: int

    def lead(self, request: Request) -> Lead | None:
        if request.tag is None:
            return None
        content_tokens = request.max_tokens if request.choices is None else 0
        return Lead(request.tag, content_tokens, self.decode, self.template.opened)

    def longest(self, request: Request, lead: Lead | None) -> int:
        """Return the most tokens that the reply can have."""
        forced = max(map(len, self._without_reasoning(request.choices, lead)))
        if request.think:
            cues = [lead.opening, f"\n{lead.opening}"] if lead else [request.cue]
            bridge = max(len(bridge) for cue in cues for bridge in self._bridges(cue))
            forced = max(forced, bridge + max(map(len, self._endings(request.choices, lead))))
        return request.think + forced + (lead.content_tokens if lead else 0)

    def choices(self, request: Request, lead: Lead | None, reasoning: list[int]) -> Choices:
        """Return the sequences that may follow the free `reasoning`."""
        if not reasoning:
            return choices_of(self._without_reasoning(request.choices, lead))
        bridge = self._bridge(reasoning, lead, request.cue)
        return choices_of(tuple(bridge + ending for ending in self._endings(request.choices, lead)))

    def read(self, request: Request, generation: Generation) -> tuple[str, str | None, TokenIds]:
        """Return a finished reply's text, its choice, and any ids that later prompts need to close it."""
        ids, start, lead = generation.reply, generation.restricted_from, generation.lead
        if start is None or not generation.choices:
            return self.template.opened + self.decode(ids), None, ()
        choice = None
        if request.choices is not None:
            choice = request.choices[generation.choices.sequences.index(tuple(ids[start:]))]
        if lead is None:
            reasoning = _closed(self.decode(ids[:start])) + request.cue if start else ""
            return reasoning + (choice or ""), choice, ()
        text = _closed(self.template.opened + self.decode(ids[:start])) if start else lead.opening
        if start and not self._wrote_opening(ids[:start], lead):
            text += "\n" + lead.opening
        if choice is not None:
            return text + choice + lead.closing, choice, ()
        content = ids[generation.content_from :]
        closing = "" if lead.has_closed(content) else lead.closing
        return text + self.decode(content) + closing, None, self.codec.text(closing)

    def as_own(self, reply: str) -> TokenIds:
        """Return the ids with which this model would give a reply that any model may have written."""
        template, (thought, answer, unclosed) = self.template, split_thinking(reply)
        if thought is None or not (markers := template.markers):
            return self.codec.joined(template.before_answer, reply)
        closing = "" if unclosed else markers.before_closing + markers.closing
        return self.codec.joined("" if template.opened else markers.opening, thought, closing, answer)

    def decode(self, ids: list[int]) -> str:
        return self.codec.decode(ids[:-1] if ids[-1] in self.end_tokens else ids)

    def _wrote_opening(self, reasoning: list[int], lead: Lead) -> bool:
        return reasoning[-1] not in self.end_tokens and lead.has_opened(reasoning)

    def _without_reasoning(self, choices: Sequence[str] | None, lead: Lead | None) -> tuple[TokenIds, ...]:
        before, joined = self.template.before_answer, self.codec.joined
        if lead:
            return tuple(joined(before, lead.opening) + ending for ending in self._endings(choices, lead))
        return tuple((*joined(before, choice), self.end_token) for choice in choices or ())

    def _endings(self, choices: Sequence[str] | None, lead: Lead | None) -> list[TokenIds]:
        if choices is None:
            return [()]
        closing = self.codec.text(lead.closing) if lead else ()
        return [(*self.codec.text(choice), *closing, self.end_token) for choice in choices]

    def _bridge(self, reasoning: list[int], lead: Lead | None, cue: str) -> TokenIds:
        """Return the tokens that are forced between the free `reasoning` and the choice or the content."""
        if lead and self._wrote_opening(reasoning, lead):
            return ()
        has_ended = reasoning[-1] in self.end_tokens
        if lead:
            cue = lead.opening if has_ended else f"\n{lead.opening}"
        cut, cut_while_thinking, ended = self._bridges(cue)
        if has_ended:
            return ended
        unclosed = split_thinking(self.template.opened + self.decode(reasoning)).unclosed
        return cut_while_thinking if unclosed == self._markers else cut

    def _bridges(self, cue: str) -> list[TokenIds]:
        """Return the forced tokens for free text that was cut off, cut off while thinking, or ended."""
        codec, new_turn = self.codec, self.codec.markup(self.template.between["user", "assistant"])
        if new_turn and new_turn[0] in self.end_tokens:
            new_turn = new_turn[1:]
        return [
            codec.text(cue),
            codec.markup(self._markers.cut_short) + codec.text(cue),
            new_turn + codec.joined(self.template.before_answer, cue),
        ]

    @property
    def _markers(self) -> Markers:
        """The model's own markers, or else the commonest, which any model may write."""
        return self.template.markers or FAMILIES[0]


def _closed(reasoning: str) -> str:
    """Return `reasoning` with its thinking closed, if that is still open."""
    unclosed = split_thinking(reasoning).unclosed
    return reasoning + unclosed.before_closing + unclosed.closing if unclosed else reasoning
