"""A model that is a function, for tests."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Self

import anyio.lowlevel

from mage_sdk.messages import Reply, Request
from mage_sdk.support.errors import ModelError

Answer = str | Reply | None


class FunctionModel:
    """A model that replies with what a function returns. It is meant for tests.

    Args:
        function: A plain or async function from a `Request` to a text, a `Reply`, or None for an empty reply.
            A plain function runs on the event loop, so keep it quick.
        chooses: Whether the function holds its replies to `Request.choices`.
        policy: The policy id that a reply gets when the function returns no `Reply` of its own.
    """

    def __init__(
        self,
        function: Callable[[Request], Answer | Awaitable[Answer]],
        *,
        chooses: bool = False,
        policy: str = "function",
    ) -> None:
        self._function = function
        self.chooses = chooses
        self.policy = policy

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    async def complete(self, request: Request) -> Reply:
        """Call the function with `request`. Whatever it raises is passed on.

        Args:
            request: What the function is given.

        Returns:
            The function's `Reply`, or one that holds its text.

        Raises:
            ModelError: The function returned something other than a text, a `Reply` or None.
        """
        await anyio.lowlevel.checkpoint()
        answer = self._function(request)
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Reply):
            return answer
        if answer is not None and not isinstance(answer, str):
            raise ModelError(f"a FunctionModel must return text or a Reply, not {type(answer).__name__}")
        return Reply(answer or "", self.policy)
