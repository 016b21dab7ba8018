"""Builds the request bodies of one model, and adapts them to what its server rejects."""

from collections.abc import Callable
from dataclasses import replace
from urllib.parse import urlsplit

from mage_sdk.messages import Request
from mage_sdk.models.served import faults
from mage_sdk.models.served.choices import Fields
from mage_sdk.models.served.faults import Refused
from mage_sdk.models.served.responses import to_responses_request
from mage_sdk.models.served.settings import ServedSettings


class RequestBuilder:
    """Adapts only what the user did not set. Any other rejected field stays an error."""

    def __init__(self, model: str, settings: ServedSettings, warn: Callable[[str], None]) -> None:
        self.dialect = settings.dialect
        self._host = urlsplit(settings.base_url or "").hostname
        self._model = model
        self._extra_body = settings.extra_body or {}
        self._native_tools = settings.native_tools
        self._warn = warn
        self._refused_schemas: list[Fields] = []
        self._refused_fields: set[str] = set()

    @property
    def origin(self) -> str:
        """Identifies the model, the server and the API to which provider state belongs."""
        api = "responses" if self.dialect.uses_responses else "chat"
        return f"{self.dialect.provider} {self._host} {api} {self._model}"

    def disable_native_tools(self) -> None:
        self._native_tools = False
        self._warn(
            "its chat template omits tools, so they are sent as plain text, as with native_tools = false"
        )

    def build_body(self, request: Request) -> Fields:
        if request.schema in self._refused_schemas:
            request = replace(request, schema=None)
        generated = {
            key: value
            for key, value in self.dialect.body(request, self.origin, native_tools=self._native_tools).items()
            if not (key in self._refused_fields and self.dialect.is_optional(key, value))
        }
        fields = {"model": self._model} | generated | self._extra_body
        body = {key: value for key, value in fields.items() if value is not None}
        return to_responses_request(body) if self.dialect.uses_responses else body

    def adapt_to(self, refused: Refused, request: Request, body: Fields) -> None:
        """Change later bodies as the rejection of `body` requires, if possible."""
        if "messages" in body and faults.NEEDS_RESPONSES.search(refused.said):
            self.dialect = self.dialect.with_responses_api()
            return
        if refused.names("max_completion_tokens"):
            self.dialect = replace(self.dialect, limit="max_completion_tokens")
        if refused.names("between_tools") and self.dialect.switch.name == "thinking":
            # Claude Sonnet 5.5 rejects the type "disabled", and names this one.
            switch = replace(self.dialect.switch, off={"type": "between_tools"})
            self.dialect = replace(self.dialect, switch=switch)
        for key, value in body.items():
            if key not in self._extra_body and self.dialect.is_optional(key, value) and refused.names(key):
                self._refused_fields.add(key)
                self._warn(f"it refuses the field {key}, so that is left out, and its own default holds")
        if request.schema and body.keys() & {"response_format", "text"} and refused.is_of_schema():
            self._refused_schemas.append(request.schema)
            self._warn("it refuses a typed move's schema, so replies are only checked against that")

    def suggest_remedy(self, refused: Refused, request: Request, body: Fields) -> str:
        """Return the suffix for the message of a rejection that `adapt_to` cannot resolve."""
        names_thinking = any(map(refused.names, ("thinking", "reasoning", "reasoning_effort")))
        if request.thinking is not None and names_thinking and faults.UNSUPPORTED.search(refused.said):
            setting = f"thinking = {str(request.thinking).lower()}"
            return f"; {setting} is not available for this model at this endpoint, so leave thinking unset"
        if "tools" in body and "tool" in refused.said:
            return "; if it has no tool calls, set native_tools = false"
        return ""
