"""Writes one seat's calls into a transcript, each prompt as what it adds to the last."""

from collections import deque
from typing import Self

from mage_sdk.messages import Message, Reply, Request, ToolCall
from mage_sdk.records import Call, CallKind, Decide, Prompt, Sampling, whole_prompt_ids, whole_prompts
from mage_sdk.support.sequences import shared_length


class CallLog:
    def __init__(self, seat: int, calls: list[Call]) -> None:
        self.step = 0
        """The referee keeps this at the step being decided."""
        self._seat = seat
        self._calls = calls
        self._own: list[int] = []
        """The places of this seat's calls."""
        self._messages: list[Message] = []
        """Those of the last prompt."""
        self._ids: list[int] = []
        """Those of the last prompt and its reply."""

    @classmethod
    def resumed(cls, calls: list[Call]) -> Self:
        """Return a log that goes on after `calls`, which are all of one player."""
        call_log = cls(0, calls)
        if calls:
            (messages,), (ids,) = deque(whole_prompts(calls), 1), deque(whole_prompt_ids(calls), 1)
            call_log._own = [len(calls) - 1]
            call_log._messages = messages
            call_log._ids = [*(ids or ()), *(calls[-1].token_ids or ())]
        return call_log

    def add(
        self,
        request: Request,
        reply: Reply,
        *,
        kind: CallKind,
        role: str | None,
        episode: int,
        anchor: str,
        decide: Decide,
        action: str | None,
        fault: str | None,
        dropped: int,
        tool_calls: tuple[ToolCall, ...],
    ) -> None:
        call = Call(
            seat=self._seat,
            kind=kind,
            role=role,
            episode=episode,
            step=self.step if kind == "play" else None,
            anchor=anchor,
            decide=decide,
            prompt=self._prompt_delta(request, reply),
            dropped=dropped,
            reply=reply.text,
            action=action,
            fault=fault,
            tool_calls=tool_calls,
            truncated=reply.truncated,
            policy=reply.policy,
            sampling=Sampling(request.temperature, request.top_p, request.top_k),
            prompt_tokens=reply.prompt_tokens,
            reply_tokens=reply.reply_tokens,
            cache_write_tokens=reply.cache_write_tokens,
            seconds=reply.seconds,
            token_ids=reply.token_ids,
            logprobs=reply.logprobs,
            distribution=reply.distribution,
            choice_ids=reply.choice_ids,
            restricted_from=reply.restricted_from,
            allowed_ids=reply.allowed_ids,
        )
        self._own.append(len(self._calls))
        self._calls.append(call)

    def reject(self, back: int, reason: str) -> None:
        """Mark a call as invalid. `back` is 1 for this seat's last call, and 0 for none."""
        if back:
            self._calls[self._own[-back]].fault = reason

    def _prompt_delta(self, request: Request, reply: Reply) -> Prompt:
        # Most messages are the last prompt's own objects, which compare without being read.
        messages = list(request.messages)
        same = shared_length(self._messages, messages)
        earlier, new = ([(m.role, m.content) for m in each[same:]] for each in (self._messages, messages))
        earlier += [("assistant", self._calls[place].reply) for place in self._own[-1:]]
        whole = shared_length(earlier, new)
        new, characters = new[whole:], 0
        if new and whole < len(earlier):
            role, text = new[0]
            characters = shared_length(earlier[whole][1], text)
            new[0] = (role, text[characters:])

        ids = list(reply.prompt_ids or ())
        shared_ids = shared_length(self._ids, ids)
        self._messages, self._ids = messages, [*ids, *(reply.token_ids or ())]
        return Prompt(
            after=self._own[-1] if self._own else None,
            shared_messages=same + whole,
            shared_characters=characters,
            messages=new,
            shared_ids=shared_ids,
            ids=None if reply.prompt_ids is None else ids[shared_ids:],
        )
