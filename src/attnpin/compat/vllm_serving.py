"""The patches to vLLM's front end and engine core, through which requests and updates pass."""

from asyncio import Lock
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from functools import cache
from typing import Any

from attnpin.compat.vllm import replace

_FIT = "attnpin_fit"  # on an engine, while its workers are known to have no objection


def before_requests(check: Callable[[Any, str, Any], None]) -> None:
    """Have `check(model_config, request_id, params)` see each, where errors reach its sender."""
    from vllm.v1.engine.input_processor import InputProcessor

    def process(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **named: Any
    ) -> Any:
        request = stock(self, request_id, prompt, params, *args, **named)
        check(self.model_config, request_id, params)
        return request

    stock = replace(InputProcessor, "process_inputs", process)


def relay_objections(refusal: type[Exception]) -> None:
    """Refuse requests while the workers won't sample. Their own error would end the engine."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    def judge(engine: Any, answers: list[str | None]) -> None:
        for answer in filter(None, answers):
            raise refusal(answer)
        setattr(engine, _FIT, True)

    def doubting(stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, method: Any, *args: Any, **named: Any) -> Any:
            if method == "attnpin_ask":
                setattr(self, _FIT, False)
            return stock(self, method, *args, **named)

        return call

    def add(self: Any, *args: Any, **named: Any) -> Any:
        if not getattr(self, _FIT, False):
            judge(self, self.collective_rpc("attnpin_objection"))
        return stock_add(self, *args, **named)

    async def add_async(self: Any, *args: Any, **named: Any) -> Any:
        async with vars(self).setdefault("attnpin_asking", Lock()):  # one asks for a whole burst
            # A paused engine queues requests, and may well be in the middle of an update.
            if not getattr(self, _FIT, False) and not await self.is_paused():
                judge(self, await self.collective_rpc("attnpin_objection"))
        return await stock_add_async(self, *args, **named)

    for engine in (LLMEngine, AsyncLLM):
        replace(engine, "collective_rpc", doubting(engine.collective_rpc))
    stock_add = replace(LLMEngine, "add_request", add)
    stock_add_async = replace(AsyncLLM, "add_request", add_async)


def mark_tokens() -> None:
    """An update's version becomes vLLM's in the call that proves it, so no step comes between."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore

    def call(
        self: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        answers = stock(self, method, timeout, args, kwargs)
        if method == "attnpin_ask" and args[0] == "prove" and not any(answers):
            self.set_weight_version(stock(self, "attnpin_describe")[0]["version"])
        return answers

    async def tasks(self: Any) -> Any:
        _mark_responses()  # a server asks this as it starts, and other processes import none of it
        return await stock_tasks(self)

    stock = replace(EngineCore, "collective_rpc", call)
    stock_tasks = replace(AsyncLLM, "get_supported_tasks", tasks)


@cache
def _mark_responses() -> None:
    """vLLM leaves the versions out of its OpenAI-style responses."""
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

    def marked(response: Any, results: list[Any]) -> Any:
        outputs = [output for result in results for output in result.outputs]
        if hasattr(response, "choices"):  # it is no error
            for choice, output in zip(response.choices, outputs, strict=True):
                choice.weight_versions = list(map(asdict, output.weight_versions or ()))
        return response

    def complete(self: Any, results: list[Any], *args: Any, **named: Any) -> Any:
        return marked(stock_complete(self, results, *args, **named), results)

    async def chat(self: Any, request: Any, results: Any, *args: Any, **named: Any) -> Any:
        last: list[Any] = []

        async def watched() -> AsyncIterator[Any]:
            async for result in results:
                last[:] = [result]
                yield result

        return marked(await stock_chat(self, request, watched(), *args, **named), last)

    name = "request_output_to_completion_response"
    stock_complete = replace(OpenAIServingCompletion, name, complete)
    stock_chat = replace(OpenAIServingChat, "chat_completion_full_generator", chat)
