"""Turn an OpenAI-style server's responses, whole or streamed, into records of ids and logprobs.

No text is ever tokenised again: a sampler may draw tokens that the tokenizer would not choose.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from attnpin.dispatch.environment import warn_once

Record = dict[str, Any]
# The id of each text that exactly one token has. It is called only if a server gives no ids.
Spellings = Callable[[], dict[str, int]]

_ASK_FOR_IDS = 'Ask for them with "return_token_ids": true'
_NO_LOGPROB = -9999  # what OpenAI's interface has in place of one


@dataclass
class _Choice:
    line: int
    temperature: Any
    prompt: Any = None
    ids: list[Any] = field(default_factory=list)
    tokens: list[Any] = field(default_factory=list)  # an id or a text, for each logprob
    logprobs: list[Any] = field(default_factory=list)
    text: str = ""


def is_response(record: Record) -> bool:
    return "choices" in record or "error" in record or isinstance(record.get("response"), dict)


class Responses:
    """Holds each stream's chunks until its last has come."""

    def __init__(self, spellings: Spellings) -> None:
        self.spellings = spellings
        self.streams: dict[str, _Choice] = {}

    def add(self, record: Record, line: int) -> Iterator[tuple[int, Record]]:
        """The choices that this completes, each with the line on which it began."""
        response = _unwrapped(record)
        given, ended = _get(response, "choices", list), []
        for each in given:
            key = json.dumps([response.get("id"), isinstance(each, dict) and each.get("index")])
            choice = self.streams.pop(key, None) or _Choice(line, record.get("temperature"))
            _extend(choice, each, [each, response, record])
            goes_on = "id" in response and each.get("finish_reason", "stop") is None
            if goes_on and response.get("object") != "chat.completion":
                self.streams[key] = choice
            else:
                ended.append(choice)
        found = [(choice.line, self._record(choice)) for choice in ended]
        if ended and len(ended) == len(given) and all(choice.line == line for choice in ended):
            _check_usage(ended, _get(response, "usage", dict))
        yield from found

    def rest(self) -> Iterator[tuple[int, Record]]:
        """A stream that was cut off is right as far as it goes."""
        yield from ((x.line, self._record(x)) for x in self.streams.values() if x.logprobs or x.ids)

    def _record(self, choice: _Choice) -> Record:
        if not choice.logprobs and (choice.ids or choice.text):
            raise ValueError(
                'the response has no logprobs. Ask for them with "logprobs": 1, or in a chat with '
                '"logprobs": true.'
            )
        if not isinstance(choice.prompt, list):
            raise ValueError(
                "the response doesn't have the prompt's token ids, and its text might be tokenised "
                f"otherwise here. {_ASK_FOR_IDS}, or give the server's URL in place of the file."
            )
        count = len(choice.prompt)
        has_prompt = choice.tokens[:count] == choice.prompt
        has_prompt |= bool(choice.ids) and len(choice.logprobs) == count + len(choice.ids)
        if has_prompt and choice.logprobs[:1] == [None]:  # as "echo" gives it
            del choice.tokens[:count], choice.logprobs[:count]
        if _NO_LOGPROB in choice.logprobs:
            raise ValueError(f"a logprob is {_NO_LOGPROB}, which a server gives when it has none.")
        named = choice.tokens and not any(isinstance(token, str) for token in choice.tokens)
        if choice.ids and named and choice.ids != choice.tokens:
            raise ValueError("token_ids and the tokens beside the logprobs differ.")
        ids = choice.ids or (choice.tokens if named else self._looked_up(choice))
        cut = len(ids) if len(choice.tokens) == len(choice.logprobs) and not choice.ids else None
        record = {"prompt_ids": choice.prompt, "token_ids": ids, "logprobs": choice.logprobs[:cut]}
        return (
            record if choice.temperature is None else record | {"temperature": choice.temperature}
        )

    def _looked_up(self, choice: _Choice) -> list[int]:
        """The tokens up to the first whose text doesn't tell which it is."""
        ids = []
        for token in choice.tokens:
            if (found := self.spellings().get(token)) is None:
                warn_once(
                    "The server gave tokens as text, which doesn't always tell which token it is. "
                    f"Each sample is scored up to its first such token. {_ASK_FOR_IDS}."
                )
                break
            ids.append(found)
        whole, known = ("".join(map(str, x)) for x in (choice.tokens, choice.tokens[: len(ids)]))
        if choice.text not in whole and not choice.text.startswith(known):
            raise ValueError(f"the response's tokens don't spell its text. {_ASK_FOR_IDS}.")
        return ids


def spellings_of(tokenizer: Any) -> dict[str, int]:
    every = [[token] for token in tokenizer.get_vocab().values()]
    found: dict[str, list[int]] = {}
    texts = tokenizer.batch_decode(every, clean_up_tokenization_spaces=False)
    for text, ids in zip(texts, every, strict=True):
        found.setdefault(text, []).extend(ids)
    # A server writes a part of a character as nothing, or as the replacement character.
    return {k: ids[0] for k, ids in found.items() if len(ids) == 1 and k and "\ufffd" not in k}


def _unwrapped(record: Record) -> Record:
    """A log has it under `response`, and a batch's output under `body` in that."""
    for key in ("response", "body", None):
        if "choices" in record:
            return record
        if error := record.get("error"):
            said = error.get("message", error) if isinstance(error, dict) else error
            raise ValueError(f"the server answered with an error: {json.dumps(said)[:300]}")
        if key is not None:
            record = _get(record, key, dict) or record
    raise ValueError("the response has no choices. Use /v1/completions or /v1/chat/completions.")


def _extend(choice: _Choice, given: Record, around: list[Record]) -> None:
    choice.ids += _get(given, "token_ids", list)
    prompts = [x.get(key) for x in around for key in ("prompt_token_ids", "prompt_ids")]
    for prompt in filter(None, prompts):  # the server's own word comes first
        if choice.prompt not in (None, prompt):
            raise ValueError("one choice has two prompts. Give each stream an id of its own.")
        choice.prompt = prompt
        break
    asked = _get(around[-1], "request", dict).get("prompt")
    if choice.prompt is None and isinstance(asked, list) and all(type(x) is int for x in asked):
        choice.prompt = asked
    said = _get(given, "message", dict) or _get(given, "delta", dict)
    choice.text += _get(given, "text", str) or _get(said, "content", str)
    logprobs = _get(given, "logprobs", dict)
    choice.tokens += map(_id_or_text, _get(logprobs, "tokens", list))
    choice.logprobs += _get(logprobs, "token_logprobs", list)
    for entry in _get(logprobs, "content", list):
        text = _get(entry, "token", str)
        choice.tokens.append(entry.get("id", _id_or_text(text)))
        choice.logprobs.append(entry.get("logprob", _NO_LOGPROB))


def _id_or_text(token: Any) -> Any:
    found = re.fullmatch(r"token_id:([0-9]{1,18})", token) if isinstance(token, str) else None
    return int(found[1]) if found else token


def _check_usage(choices: list[_Choice], usage: Record) -> None:
    """A server may add a token to the prompt, or leave some tokens out of the logprobs."""
    counts = {"completion_tokens": sum(len(choice.logprobs) for choice in choices)}
    if len(choices) == 1:
        counts["prompt_tokens"] = len(choices[0].prompt)
    for name, count in counts.items():
        if usage.get(name) not in (None, count):
            raise ValueError(
                f"the server counts {json.dumps(usage[name])[:40]} {name}, but the response shows "
                f"{count}, so some are missing. {_ASK_FOR_IDS}."
            )


def _get(holder: Any, key: str, kind: type) -> Any:
    """Empty if it is missing or null."""
    if not isinstance(holder, dict):
        raise ValueError(f"{json.dumps(holder)[:40]} stands where an object with {key} belongs.")
    if (value := holder.get(key)) is not None and not isinstance(value, kind):
        raise ValueError(f"{key} is {json.dumps(value)[:40]}, unlike an OpenAI-style server's.")
    return value or kind()
