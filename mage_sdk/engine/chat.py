"""Turns messages into token ids, and sampled ids into replies.

Prompts are joined from ids: rendering each one with the chat template would split sampled text anew, drop
earlier thinking, and let text pose as a token.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from zlib import crc32

from mage_sdk.engine.answered import AnsweredPrompt, AnsweredPrompts
from mage_sdk.engine.codec import Codec
from mage_sdk.engine.lora.adapter import Adapter
from mage_sdk.engine.scheduling.choices import TokenIds
from mage_sdk.engine.scheduling.generation import Generation, Guide
from mage_sdk.engine.shaping import Shaper
from mage_sdk.engine.template import Template, own_markers, read_template
from mage_sdk.messages import CHAT_FORMAT, ChatFormat, Message, Reply, Request, Role
from mage_sdk.records import Sampling
from mage_sdk.support.caching import cached_method
from mage_sdk.support.detokenizer import IncrementalDetokenizer
from mage_sdk.support.errors import ContextOverflow, ModelError
from mage_sdk.support.markers import CALL_TAGS, OPEN_CALL

if TYPE_CHECKING:
    from mage_sdk.engine.schemas import Schemas

_LONGEST_TOKEN = 256
"""No token has more characters. Text too long for a context of such tokens is refused untokenised."""


class Chat:
    """Builds one model's prompts and reads its replies. `vocabulary` is the number of its embeddings."""

    def __init__(
        self, tokenizer: Any, end_tokens: Sequence[int], context: int, vocabulary: int | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._end_tokens: Collection[int] = dict.fromkeys(end_tokens).keys()
        self.context = context
        self._embeddings = vocabulary or len(tokenizer)
        self._vocabulary = crc32(repr(sorted(tokenizer.get_vocab().items())).encode())
        self._answered = AnsweredPrompts()
        self._codec = cached_method(self._new_codec)
        self._shaper = cached_method(self._new_shaper)
        self._schemas = cached_method(self._new_schemas)
        self._shaper(None, CHAT_FORMAT)  # a template that cannot be used fails as the model loads

    def begin(self, request: Request, policy: str, adapter: Adapter | None) -> Generation:
        """Check a request, tokenise its prompt, and return the generation that will hold its reply."""
        _check(request)
        shaper = self._shaper(request.thinking, request.chat_format)
        earlier = self._answered.take(request.messages, shaper)
        unread = request.messages[len(earlier.messages) :] if earlier else request.messages
        if sum(len(message.content) for message in unread) > self.context * _LONGEST_TOKEN:
            raise ContextOverflow(f"the prompt is far longer than the context of {self.context} tokens")
        prompt = earlier.ids if earlier else []
        prompt += self._prompt_ids(unread, shaper, request.chat_format, at_start=not earlier)
        free_tokens, reply_limit, restrict, lead = request.max_tokens, request.max_tokens, None, None
        if request.choices is not None or request.tag is not None:
            lead = shaper.lead(request)
            free_tokens, reply_limit = request.think, shaper.longest(request, lead)
            restrict = partial(shaper.choices, request, lead)
        if len(prompt) + reply_limit > self.context:
            raise ContextOverflow(
                f"a prompt of {len(prompt)} tokens and a reply of up to {reply_limit} "
                f"do not fit the context of {self.context}"
            )
        return Generation(
            prompt,
            policy=policy,
            adapter=adapter,
            sampling=Sampling(request.temperature, request.top_p, request.top_k),
            seed=request.seed,
            end_tokens=self._end_tokens,
            free_tokens=free_tokens,
            longest=len(prompt) + reply_limit,
            restrict=restrict,
            lead=lead,
            guide=self._guide(request, shaper) if request.schema and not restrict else None,
            mark=object(),
            follows=earlier.mark if earlier else None,
        )

    def reply(self, request: Request, generation: Generation) -> Reply:
        """Return the reply that a finished generation holds."""
        shaper, ids = self._shaper(request.thinking, request.chat_format), generation.reply
        text, choice, closing = shaper.read(request, generation)
        # The template's own end of turn follows a message, so the sampled end token is left out.
        kept = (*(ids[:-1] if generation.ended else ids), *closing)
        message = Message(role="assistant", content=text, token_ids=kept, checksum=self._checksum(text))
        prompt = generation.tokens[: generation.prompt_length]
        answered = AnsweredPrompt(list(request.messages), prompt[:], shaper, generation.mark)
        self._answered.add(answered, message)
        return Reply(
            text,
            generation.policy,
            truncated=not generation.ended and (generation.lead is None or bool(closing)),
            choice=choice,
            prompt_tokens=generation.prompt_length,
            reply_tokens=len(ids),
            prompt_ids=prompt,
            token_ids=ids,
            logprobs=generation.logprobs,
            distribution="sampled",
            choice_ids=generation.choices.sequences if generation.choices else None,
            restricted_from=generation.restricted_from,
            allowed_ids=generation.guided or None,
            message=message,
        )

    def create_text_reader(self, request: Request) -> Callable[[Generation], str]:
        """Return a function that gives the free text so far of one unfinished reply, on any thread."""
        shaper = self._shaper(request.thinking, request.chat_format)
        detokenizer = IncrementalDetokenizer(shaper.decode)

        def read_text(generation: Generation) -> str:
            ids = generation.reply[: generation.restricted_from]
            return shaper.template.opened + detokenizer.update(ids) if ids else ""

        return read_text

    def example(self, request: Request, reply: str, *, ended: bool) -> tuple[list[int], list[int]]:
        """Return the ids of a request's prompt, and of a reply that any model may have written to it."""
        shaper = self._shaper(request.thinking, request.chat_format)
        prompt = self._prompt_ids(request.messages, shaper, request.chat_format, at_start=True)
        ids = [*shaper.as_own(reply)]
        ids += [shaper.end_token] if ended or not ids else []
        if len(prompt) + len(ids) > self.context:
            raise ContextOverflow(f"a prompt and its reply do not fit the context of {self.context}")
        return prompt, ids

    def _prompt_ids(
        self, messages: Sequence[Message], shaper: Shaper, chat_format: ChatFormat, *, at_start: bool
    ) -> list[int]:
        """Return the ids of a prompt, or of the rest of one, which starts with a reply.

        All that lies between two replies is encoded together, as the template's own rendering would be.
        """
        ids: list[int] = []
        pieces: list[str] = []
        last: Role | None = None
        for message in messages:
            if last or at_start:
                pieces.append(_between(shaper.template, last, message.role))
            if message.role == "assistant":
                ids += shaper.codec.joined(*pieces, at_start=at_start and not ids)
                ids += self._reply_ids(message, shaper, chat_format)
                pieces = []
            else:
                pieces.append(message.content)
            last = message.role
        pieces.append(_between(shaper.template, last, "assistant"))
        ids += shaper.codec.joined(*pieces, at_start=at_start and not ids)
        if ids and not 0 <= min(ids) <= max(ids) < self._embeddings:  # it would fail its whole batch
            raise ModelError(f"the prompt holds a token beyond the model's {self._embeddings} embeddings")
        return ids

    def _reply_ids(self, message: Message, shaper: Shaper, chat_format: ChatFormat) -> TokenIds:
        if message.token_ids is not None and message.checksum == self._checksum(message.content):
            return message.token_ids
        return shaper.codec.text(message.content) if chat_format == 1 else shaper.as_own(message.content)

    def _guide(self, request: Request, shaper: Shaper) -> Guide | None:
        """Return the guide along a request's schema. A model that thinks before it answers gets none."""
        if not request.schema or shaper.template.opened or shaper.template.before_answer:
            return None
        may_call = request.tools and request.tools.may_call
        return self._schemas(shaper.end_token).guide(
            request.schema, shaper.codec.markup(OPEN_CALL)[:1] if may_call else ()
        )

    def _new_schemas(self, end_token: int) -> Schemas:
        from mage_sdk.engine.schemas import Schemas

        return Schemas(self._tokenizer, self._embeddings, end_token)

    def _new_codec(self, chat_format: ChatFormat) -> Codec:
        markers = own_markers(self._tokenizer)
        visible = (markers.opening, markers.cut_short) if markers else ()
        return Codec(self._tokenizer, self._embeddings, (*visible, *CALL_TAGS), apart=chat_format == 1)

    def _new_shaper(self, thinking: bool | None, chat_format: ChatFormat) -> Shaper:
        template, codec = read_template(self._tokenizer, thinking, chat_format), self._codec(chat_format)
        after_reply = codec.markup(template.between["assistant", "user"])
        end_token = next(token for token in (*after_reply, *self._end_tokens) if token in self._end_tokens)
        return Shaper(template, codec, self._end_tokens, end_token)

    def _checksum(self, text: str) -> int:
        return crc32(text.encode(errors="replace"), self._vocabulary)


def _between(template: Template, last: Role | None, role: Role) -> str:
    if (last, role) in template.between:
        return template.between[last, role]
    if last == role != "assistant":
        return "\n\n"
    raise ModelError("messages must be an optional system one, then user and assistant in turn, user last")


def _check(request: Request) -> None:
    """Refuse a request that would break a forward pass, so that it fails alone and not with its batch."""
    if request.choices is not None and (isinstance(request.choices, str) or not request.choices):
        raise ModelError("choices must be a list of one or more texts")
    if request.tag is not None and not (isinstance(request.tag, str) and request.tag.isidentifier()):
        raise ModelError(f"a tag must be one word, such as 'action', not {request.tag!r:.60}")
    if request.scored and (request.choices is None or request.think):
        raise ModelError("a scored request needs choices, and cannot think before them")
    if request.max_tokens < 1 or request.think < 0 or (request.top_k is not None and request.top_k < 1):
        raise ModelError("max_tokens and top_k must be at least 1, and think at least 0")
    if not (0 <= request.temperature < float("inf") and 0 < request.top_p <= 1):
        raise ModelError("temperature must be at least 0, and top_p above 0 and at most 1")
