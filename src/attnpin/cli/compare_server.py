"""Sample from the OpenAI-style server at a URL that the user has given, and from no other."""

import json
import re
import urllib.error
import urllib.request
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

_SECONDS = 600
_LARGEST = 2**28  # bytes
# Or a server would apply those of the checkpoint's generation_config.
_WHOLE_DISTRIBUTION = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


def is_url(source: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", source))


class Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            is_plain = parts.port != 0 and not (parts.query or "@" in parts.netloc)
        except ValueError as error:
            raise ValueError(f"The URL can't be read: {error}.") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
            raise ValueError(
                "The URL must be like http://127.0.0.1:8000 or https://host/v1, with no query or "
                "password. Give a key with --api-key."
            )
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise ValueError("--api-key has a space or another character that no key has.")
        path = re.sub(r"(/v1)?((/chat)?/completions|/models)?/*$", "", parts.path, count=1)
        self.url = f"{parts.scheme}://{parts.netloc}{path}/v1"
        self.headers = {"Content-Type": "application/json"}
        self.headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def name_for(self, model: str) -> str:
        """What the server calls it."""
        listed = self._ask("models").get("data")
        entries = [x for x in listed if isinstance(x, dict)] if isinstance(listed, list) else []
        names = [x["id"] for x in entries if isinstance(x.get("id"), str)]
        if model not in names and len(names) != 1:
            raise ValueError(
                f"{self.url} serves {json.dumps(names)[:300]}. Name one with --served-model."
            )
        return model if model in names else names[0]

    def complete(
        self, name: str, prompts: list[list[int]], new_tokens: int, temperature: float, at_once: int
    ) -> Generator[tuple[int, dict[str, Any]]]:
        """Each prompt's number, and its request and response. Ids go out, so both sides agree."""

        def exchange(number: int, prompt: list[int]) -> tuple[int, dict[str, Any]]:
            request = {"model": name, "prompt": prompt, "max_tokens": new_tokens, "seed": number}
            request |= {"temperature": temperature, "logprobs": 1, "return_token_ids": True}
            response = self._ask("completions", request | _WHOLE_DISTRIBUTION)
            return number, {"request": request, "response": response}

        pool = ThreadPoolExecutor(at_once)
        try:
            yield from pool.map(exchange, range(1, len(prompts) + 1), prompts)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, route: str, body: Any = None) -> dict[str, Any]:
        url, data = f"{self.url}/{route}", None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(url, data, self.headers)
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=_SECONDS) as reply:
                text = reply.read(_LARGEST)
        except urllib.error.HTTPError as error:
            raise ConnectionError(f"{url} answered {error.code}: {_explained(error)}") from None
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "reason", error)
            raise ConnectionError(f"{url} can't be reached: {cause}. Is the server up?") from None
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise ValueError(f"{url} answered {text[:80]!r}, unlike an OpenAI-style server.")
        return found


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any) -> None:
        return None


def _explained(error: urllib.error.HTTPError) -> str:
    if 300 <= error.code < 400:
        return f"it redirects to {error.headers.get('Location')!r}. Give that URL if you trust it."
    said = " ".join(error.read(600).decode(errors="replace").split()) or error.reason
    return f"{said} Give its key with --api-key." if error.code in (401, 403) else said
