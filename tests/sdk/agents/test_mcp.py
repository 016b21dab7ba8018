"""The tools of a real MCP server, in a process of its own."""

import sys

import mcp
import pytest
from mcp.server import MCPServer, Server
from mcp.types import CallToolResult, ListToolsResult, TextContent

from arena import Recorder
from mage_sdk import Agent, MageError, mcp_tools
from tests.support.bicycles import call
from tests.support.commands import ROOT
from tests.support.toys import scripted

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_results_errors_and_a_server_that_stalls_or_has_gone(tmp_path):
    program = mcp.StdioServerParameters(command=sys.executable, args=[f"{ROOT}/tests/support/mcp_server.py"])

    async def results(*calls, **settings):
        agent = Agent(scripted("".join(calls), "Done."), tools=tools, decide="reply", **settings)
        player = agent.player()
        await player.act("Go.")
        return [(call.failed, call.result) for call in player.memory.turns[-1].told.tool_calls]

    async with mcp.Client(program) as client:
        tools = await mcp_tools(client)
        assert [tool.name for tool in tools] == ["shelf_count", "photo", "stall"]
        assert tools[0].description == "Count the bicycles of one colour."
        assert tools[0].parameters["required"] == ["colour"]
        assert await results(call("stall"), tool_timeout=0.1) == [
            (True, "Error: it gave no result within 0.1 seconds")
        ]
        red, pink, missing, photo = await results(
            call("shelf_count", colour="red"),
            call("shelf_count", colour="pink"),
            call("shelf_count"),
            call("photo"),
        )
    assert red == (False, "7") and photo == (False, "(image left out)")
    assert pink[0] and "we have no pink shelf" in pink[1]
    assert missing[0] and "Field required" in missing[1]
    ((failed, _),) = await results(call("photo"))
    assert failed
    for _ in "12":  # the second time, it must be known for the same agent
        Recorder(tmp_path, Agent(scripted(), tools=tools), reward_range=(0, 1))


async def test_it_takes_a_client():
    with pytest.raises(MageError, match=r"takes the client of `async with mcp.Client"):
        await mcp_tools("server.py")


async def test_a_tool_without_arguments_lists_its_properties_as_openai_demands():
    class Terse(MCPServer):
        async def list_tools(self):
            return [mcp.Tool(name="ping", input_schema={"type": "object"})]

    async with mcp.Client(Terse("terse")) as client:
        (tool,) = await mcp_tools(client)
    assert tool.parameters == {"type": "object", "properties": {}}


def define_tool(name, **fields):
    return mcp.Tool(name=name, input_schema={"type": "object"}, **fields)


def build_server(pages, result=None):
    """Return a server that maps a cursor to `(tools, next_cursor)`. A tool returns `result`, or its name."""

    async def list_tools(context, params):
        tools, next_cursor = pages[params and params.cursor]
        return ListToolsResult(tools=tools, next_cursor=next_cursor)

    async def call_tool(context, params):
        return result or CallToolResult(content=[TextContent(text=params.name)])

    return Server("mock", on_list_tools=list_tools, on_call_tool=call_tool)


@pytest.mark.parametrize(
    "pages",
    [
        {None: ("a", ""), "": ("b", None)},
        {None: ("a", ""), "": ("", "2"), "2": ("b", None)},
        {None: ("a", "2"), "2": ("b", ""), "": ("a", "2")},
        {None: ("ab", ""), "": ("ab", "")},
    ],
)
async def test_an_empty_cursor_is_followed_once(pages):
    pages = {cursor: ([*map(define_tool, names)], after) for cursor, (names, after) in pages.items()}
    async with mcp.Client(build_server(pages)) as client:
        assert [tool.name for tool in await mcp_tools(client)] == ["a", "b"]


async def test_names_that_collide_after_sanitising_stay_distinct():
    names = ["stock.count", "stock_count", "stock_count_2", "x" * 65, "x" * 66]
    async with mcp.Client(build_server({None: ([*map(define_tool, names)], None)})) as client:
        called_names = {tool.name: await tool.run({}, 60) for tool in await mcp_tools(client)}
    expected = ["stock_count_3", "stock_count", "stock_count_2", "x" * 64, "x" * 62 + "_2"]
    assert called_names == dict(zip(expected, names, strict=True))


async def test_a_tool_that_is_visible_only_to_apps_is_not_offered():
    visibilities = {"refresh": ["app"], "both": ["model", "app"], "unset": None}
    tools = [define_tool(name, _meta={"ui": {"visibility": value}}) for name, value in visibilities.items()]
    async with mcp.Client(build_server({None: (tools, None)})) as client:
        assert [tool.name for tool in await mcp_tools(client)] == ["both", "unset"]


@pytest.mark.parametrize(
    ("texts", "data", "expected"),
    [
        (["Found 1."], {"ids": [7]}, 'Found 1.\n{"ids":[7]}'),
        (["Found 1.", '{"ids": [7]}'], {"ids": [7]}, 'Found 1.\n{"ids": [7]}'),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        (["7"], {"result": "7"}, "7"),
        ([], {"ids": []}, '{"ids":[]}'),
    ],
)
async def test_structured_content_is_sent_exactly_once(texts, data, expected):
    result = CallToolResult(content=[TextContent(text=text) for text in texts], structured_content=data)
    async with mcp.Client(build_server({None: ([define_tool("find")], None)}, result)) as client:
        (tool,) = await mcp_tools(client)
        assert await tool.run({}, 60) == expected
