"""A model is any object with one method, from a request to a reply."""

from typing import Protocol

from mage_sdk.messages import Reply, Request


class Model(Protocol):
    """What an agent needs of a language model. Any object with `complete` will do.

    A model may also have the attribute `chooses = True`. It then promises to hold its replies to
    `Request.choices`, and agents use that.
    """

    async def complete(self, request: Request) -> Reply:
        """Answer one request. Many calls may be in progress at once.

        Args:
            request: The conversation, and how to sample the reply.

        Returns:
            The model's reply.

        Raises:
            ContextOverflow: The prompt and the longest reply do not fit in the model's context.
            ModelError: No reply came.
        """
