"""Holds one reply while it is sampled, token by token."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from random import Random
from typing import TYPE_CHECKING, Protocol

from mage_sdk.engine.scheduling.choices import Choices, TokenIds
from mage_sdk.engine.scheduling.lead import Lead
from mage_sdk.records import Sampling

if TYPE_CHECKING:
    from mage_sdk.engine.lora.adapter import Adapter


class Guide(Protocol):
    """Restricts free text token by token."""

    def accept(self, token: int) -> None: ...

    def allowed(self) -> TokenIds | None: ...


class Generation:
    """One request in the engine, with its prompt and its reply so far.

    The reply has up to `free_tokens` of free text. If `restrict` is given, it is then called with that text's
    ids, and the reply goes on with one of the choices that it returns. A `lead` may end the free text early,
    and may ask for more of it after the choice. A `guide` restricts a reply that has neither. Tokens
    that are `given` are scored in place of any that would be drawn.
    """

    def __init__(
        self,
        prompt: list[int],
        *,
        policy: str,
        adapter: Adapter | None,
        sampling: Sampling,
        seed: int | None,
        end_tokens: Collection[int],
        free_tokens: int,
        longest: int,
        restrict: Callable[[list[int]], Choices] | None = None,
        lead: Lead | None = None,
        guide: Guide | None = None,
        given: TokenIds = (),
        mark: object = None,
        follows: object = None,
    ) -> None:
        self.tokens = prompt
        """The prompt, and then the reply so far."""
        self.prompt_length = len(prompt)
        self.longest = longest
        """The most that `tokens` can grow to."""
        self.mark = mark
        """Names this generation, if a later one may follow it."""
        self.follows = follows
        """The mark of the generation that this one's prompt goes on from, if that is known."""
        self.policy = policy
        self.adapter = adapter
        self.sampling = sampling
        self.given = given
        self.rng = Random(seed)
        self.logprobs: list[float] = []
        self.choices: Choices | None = None
        self.restricted_from: int | None = None
        self.lead = lead
        self.content_from: int | None = None
        """Where in the reply a lead's free content starts."""
        self.allowed: TokenIds | None = None
        """The tokens that can be drawn next; None is all of them."""
        self.guided: list[TokenIds | None] = []
        """Under a guide, what `allowed` was for each token of the reply."""
        self.done = False
        self.future: Future[None] = Future()
        self._end_tokens = end_tokens
        self._free_tokens = free_tokens
        self._restrict = restrict
        self._guide = guide
        self._advance()

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def ended(self) -> bool:
        return bool(self.logprobs) and self.tokens[-1] in self._end_tokens

    def accept(self, token: int, logprob: float) -> None:
        """Append a sampled token, and any tokens that are forced after it."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self._guide:
            self._guide.accept(token)
        self._advance()

    def settle(self, error: Exception | None = None) -> None:
        """Wake whoever waits for this reply, unless they have cancelled it."""
        if self.future.done() or not self.future.set_running_or_notify_cancel():
            return
        if error:
            self.future.set_exception(error)
        else:
            self.future.set_result(None)

    def _follow(self, guide: Guide) -> None:
        while len(self.logprobs) < self._free_tokens and not self.ended:
            self.allowed = guide.allowed()
            self.guided.append(self.allowed)
            if self.allowed is None or len(self.allowed) > 1:
                return
            self.tokens.append(self.allowed[0])
            self.logprobs.append(0.0)
            guide.accept(self.allowed[0])
        self.done = True

    def _advance(self) -> None:
        if self._guide:
            self._follow(self._guide)
            return
        lead = self.lead
        if lead and self.content_from is not None:
            content = self.reply[self.content_from :]
            self.done = self.ended or len(content) >= lead.content_tokens or lead.has_closed(content)
            return
        if self.choices is None:
            has_room = len(self.logprobs) < self._free_tokens
            if has_room and not self.ended and not (lead and lead.has_opened(self.reply)):
                return
            if self._restrict is None:
                self.done = True
                return
            self.choices, self.restricted_from = self._restrict(self.reply), len(self.logprobs)
        start = self.prompt_length + (self.restricted_from or 0)
        while len(allowed := self.choices.allowed(self.tokens[start:])) == 1:
            self.tokens.append(allowed[0])
            self.logprobs.append(0.0)
        if lead and lead.content_tokens:
            self.allowed, self.content_from = None, len(self.logprobs)
        else:
            self.allowed, self.done = allowed, not allowed
