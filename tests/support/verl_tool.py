"""A tool, which verl loads from this file."""

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool


@function_tool
def count(text: str) -> str:
    """Count letters.

    Args:
        text: any.
    """
    return str(len(text))


@ToolParser.register("always")
class Always(ToolParser):
    """A random model writes no call, so each of its turns is short, and is taken for one."""

    stop_token_ids = property(lambda self: list(range(3, 20)))

    async def extract_tool_calls(self, responses_ids, tools=None):
        call = FunctionCall(name="count", arguments='{"text": "abc"}')
        return self.tokenizer.decode(responses_ids), [call]
