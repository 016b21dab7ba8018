"""Takes the tools of an MCP server, through the official client."""

import json
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any

from mage_sdk.support.errors import MageError, require_extra
from mage_sdk.support.texts import storable
from mage_sdk.tools.errors import ToolError
from mage_sdk.tools.results import serialise_result
from mage_sdk.tools.tool import LONGEST_NAME, NOT_IN_A_NAME, Tool, within

if TYPE_CHECKING:
    import mcp

MOST_PAGES = 100


async def mcp_tools(client: mcp.Client) -> list[Tool]:
    """Return the tools that an MCP server lists now, for an agent's `tools`.

    Args:
        client: An open `mcp.Client`. It must stay open while the agent plays.

    Returns:
        The tools that are visible to a model. Each has a unique `name`, with `_` for a character that the
        chat API refuses, and a numeric suffix if that makes two names equal.

    Raises:
        MageError: The `mcp` extra is not installed, `client` is no client, or the list has no end.
    """
    require_extra("mcp", "mcp", user="mcp_tools")
    import mcp

    if not isinstance(client, mcp.Client):
        raise MageError(f"mcp_tools takes the client of `async with mcp.Client(…)`, not {client!r:.60}")
    listed_tools = [listed for listed in await _list_tools(client) if _is_visible_to_model(listed)]
    names = _assign_names([listed.name for listed in listed_tools])
    return [_build_tool(client, listed, names[listed.name]) for listed in listed_tools]


async def _list_tools(client: mcp.Client) -> Collection[mcp.Tool]:
    tools: dict[str, mcp.Tool] = {}
    cursor, has_sent_empty_cursor = None, False
    for _ in range(MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {listed.name: listed for listed in page.tools}
        # An empty string is a valid cursor. Some servers send it on their last page, and then start again.
        if page.next_cursor is None or (page.next_cursor == "" and has_sent_empty_cursor):
            return tools.values()
        cursor = page.next_cursor
        has_sent_empty_cursor |= cursor == ""
    raise MageError(f"the MCP server lists more than {MOST_PAGES} pages of tools")


def _is_visible_to_model(listed: mcp.Tool) -> bool:
    """Apply `_meta.ui.visibility` of the MCP Apps extension."""
    ui = (listed.meta or {}).get("ui")
    visibility = ui.get("visibility") if isinstance(ui, dict) else None
    return not isinstance(visibility, list) or "model" in visibility


def _assign_names(server_names: list[str]) -> dict[str, str]:
    """Map each name to a unique one that the chat API accepts. An accepted name maps to itself."""
    stems = {name: NOT_IN_A_NAME.sub("_", name)[:LONGEST_NAME] for name in server_names}
    names = {name: stem for name, stem in stems.items() if name == stem}
    used_names = set(names)
    for name in sorted(stems.keys() - used_names):
        candidate, suffixes = stems[name], (f"_{number}" for number in count(2))
        while candidate in used_names:
            suffix = next(suffixes)
            candidate = stems[name][: LONGEST_NAME - len(suffix)] + suffix
        names[name] = candidate
        used_names.add(candidate)
    return names


def _build_tool(client: mcp.Client, listed: mcp.Tool, name: str) -> Tool:
    async def run(arguments: dict[str, Any], seconds: float) -> str:
        result = await within(seconds, client.call_tool(listed.name, arguments))
        texts, data = [*map(_text_of, result.content)], result.structured_content
        if not texts or (data is not None and not _contains_data(texts, data)):
            texts.append(serialise_result(data))
        if result.is_error:  # the protocol addresses this text to the model
            raise ToolError("\n".join(texts))
        return "\n".join(texts)

    parameters = dict(listed.input_schema)
    parameters.setdefault("properties", {})  # OpenAI refuses an object without them
    return Tool(name, storable(listed.description or ""), parameters, run)


def _contains_data(texts: list[str], data: Any) -> bool:
    """Return whether `texts` repeat the structured content `data`, and are not only a summary of it."""
    # The Python server wraps a value that is no object as {"result": value}, with one text per list item.
    unwrapped = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    values = [*map(_decode_text, texts)]
    return data in values or unwrapped in (texts, values, *texts, *values)


def _decode_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _text_of(part: Any) -> str:
    """Return the text of one part of a result. A picture or a sound is only named."""
    if part.type == "resource_link":
        return str(part.uri)
    return getattr(getattr(part, "resource", part), "text", f"({part.type} left out)")
