"""`attnpin compare` on an OpenAI-style server's responses, saved or live."""

import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

import pytest
import torch
from support.engines import loaded, saved
from support.models import INVARIANT
from support.serving import server
from typer.testing import CliRunner

import attnpin
from attnpin.cli.compare_server import Server
from attnpin.cli.main import app
from attnpin.parity.compare_file import Limits, open_dump, read_samples
from attnpin.parity.compare_responses import spellings_of

PROMPT, IDS, LOGPROBS = [1, 2], [3, 4, 5], [-0.5, -1.5, -2.5]
TEXTS = ["a", " b", "c"]
USAGE = {"prompt_tokens": 2, "completion_tokens": 3}


def completion(part=slice(None), usage=USAGE, **changes):
    logprobs = {"tokens": TEXTS[part], "token_logprobs": LOGPROBS[part]}
    choice = {"index": 0, "text": "".join(TEXTS[part]), "logprobs": logprobs}
    choice |= {"finish_reason": "length", "token_ids": IDS[part], "prompt_token_ids": PROMPT}
    return {"id": "c", "object": "text_completion", "choices": [choice | changes], "usage": usage}


def chat(part=slice(None), tokens=TEXTS, top=(), **changes):
    pairs = zip(tokens[part], LOGPROBS[part], strict=True)
    content = [{"token": token, "logprob": logprob} for token, logprob in pairs]
    choice = {"index": 0, "finish_reason": "stop", "logprobs": {"content": content}}
    choice |= {"message": {"content": "".join(TEXTS[part])}, "token_ids": IDS[part]}
    response = {"id": "h", "object": "chat.completion", "prompt_token_ids": PROMPT}
    return response | {"choices": [choice | changes]} | dict(top)


def lines(*records, prefix="", end="\n"):
    return "".join(f"{prefix}{json.dumps(record)}{end}" for record in records)


CHUNK = {"object": "chat.completion.chunk"}
CHAT_STREAM = [
    chat(slice(0), top=CHUNK, finish_reason=None, logprobs=None, token_ids=None),
    chat(slice(2), top=CHUNK | {"prompt_token_ids": None}, finish_reason=None),
    chat(slice(2, 3), top=CHUNK | {"prompt_token_ids": None}),
    {"id": "h", "choices": [], "usage": USAGE},
]
STREAM = [completion(slice(1), None, finish_reason=None)]
STREAM += [completion(slice(1, 3), prompt_token_ids=None)]
ECHOED = {"tokens": ["x", "y", *TEXTS], "token_logprobs": [None, -9, *LOGPROBS]}
NOT_ECHOED = {"tokens": [f"token_id:{n}" for n in IDS], "token_logprobs": [None, -1, -1]}
BARE = completion(token_ids=None, prompt_token_ids=None)
FORMS = {
    "lines": lines(completion(), chat()),
    "a list": json.dumps([completion(), chat()]),
    "an indented list": json.dumps([completion(), chat()], indent=2),
    "as curl and jq leave them": json.dumps(chat()) + json.dumps(chat(), indent=2),
    "two choices": lines(chat(top={"choices": chat()["choices"] + chat(index=1)["choices"]})),
    "events": ": ping\n\n"
    + lines(*STREAM, *CHAT_STREAM, prefix="data: ", end="\r\n\r\n")
    + "data: [DONE]\n",
    "interleaved chunks": lines(STREAM[0], *CHAT_STREAM[:2], STREAM[1], *CHAT_STREAM[2:]),
    "a stream that was cut off": lines(chat(), completion(usage=None, finish_reason=None)),
    "an echo": lines(completion(logprobs=ECHOED), chat()),
    "a batch": lines(*[{"response": {"body": chat()}, "error": None}] * 2),
    "tokens as ids": lines(*[chat(tokens=[f"token_id:{n}" for n in IDS], token_ids=None)] * 2),
    "texts alone": lines(*[{"request": {"prompt": PROMPT}, "response": BARE}] * 2),
}


def read(tmp_path, text, spellings=(("a", 3), (" b", 4), ("c", 5))):
    (tmp_path / "saved").write_text(text)
    with open_dump(tmp_path / "saved") as file:
        return list(read_samples(file, Limits(10, 8), 1.0, lambda: dict(spellings)))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(tmp_path, form):
    assert [x[:4] for x in read(tmp_path, FORMS[form])] == [(PROMPT, IDS, LOGPROBS, 1.0)] * 2


def test_a_sample_is_named_by_the_line_on_which_it_starts(tmp_path):
    second = json.dumps([completion()], indent=2).count("\n") + 1
    assert [x.line for x in read(tmp_path, FORMS["an indented list"])] == [2, second]
    assert [x.line for x in read(tmp_path, FORMS["interleaved chunks"])] == [1, 2]


def test_a_text_that_could_be_two_tokens_ends_its_sample_with_a_warning(tmp_path):
    class Tokenizer:
        def get_vocab(self):
            return {"a": 3, "b": 4, "_b": 6, "c": 5, "half": 7}

        def batch_decode(self, rows, **_):
            return ["a", " b", " b", "c", "\ufffd"]

    spellings = spellings_of(Tokenizer())
    assert spellings == {"a": 3, "c": 5}
    with pytest.warns(UserWarning, match="scored up to its first such token"):
        (sample,) = read(tmp_path, lines(completion(token_ids=None)), spellings)
    assert sample[:3] == (PROMPT, [3], [-0.5])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (BARE, "doesn't have the prompt's token ids"),
        ({"request": {"prompt": "Hi"}, "response": BARE}, "doesn't have the prompt's token ids"),
        (STREAM[1], "doesn't have the prompt's token ids"),
        (chat(logprobs=None), "has no logprobs"),
        (completion(token_ids=[3, 4]), "3 entries for 2 sampled"),
        (completion(token_ids=None, text="a c"), "tokens don't spell its text"),
        (chat(tokens=["token_id:3"] * 3), "token_ids and the tokens beside the logprobs differ"),
        (completion(usage=USAGE | {"prompt_tokens": 3}), "counts 3 prompt_tokens"),
        (completion(usage=USAGE | {"completion_tokens": 4}), "counts 4 completion_tokens"),
        (completion(logprobs={"token_logprobs": [-1, -9999.0, -1]}), "a logprob is -9999"),
        (completion(token_ids=None, logprobs={"token_logprobs": LOGPROBS}), "3 entries for 0"),
        (
            completion(token_ids=None, logprobs={"tokens": [[3]] * 3, "token_logprobs": LOGPROBS}),
            r"holds \[3\]",
        ),
        (
            completion(usage=None, token_ids=None, logprobs=NOT_ECHOED),
            "null, which is not a logprob",
        ),
        (completion(logprobs=[-1]), r"logprobs is \[-1\], unlike"),
        ({"choices": [7]}, "7 stands where an object"),
        ({"error": {"message": "no \x1b[2J"}}, r'answered with an error: "no \\u001b'),
        ({"response": {"output": []}}, "has no choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_might_be_misread_is_refused(tmp_path, record, message):
    with pytest.raises(ValueError, match=f"saved, line 2: .*{message}"):
        read(tmp_path, lines(chat(), record))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    saved(folder)
    (folder / "prompts.txt").write_text("w5 w6 w7\nw8\nw9 w9\n")
    return folder


@contextmanager
def serving(answer, monkeypatch):
    """`answer(path, body, headers)` gives a status and what to send. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, reply = answer(self.path, body, self.headers)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{mock.server_port}"
        finally:
            mock.shutdown()


def compare(folder, source, *options):
    arguments = ["compare", str(folder), source, *map(str, options)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.slow
@pytest.mark.parametrize("gives_ids", [True, False])
def test_it_samples_from_a_server(folder, gives_ids, monkeypatch):
    model, lock, asked = attnpin.pin(loaded(folder), INVARIANT), threading.Lock(), []

    def answer(path, body, headers):
        asked.append((path, body.get("model"), headers["Authorization"]))
        if path == "/v1/models":
            return 200, {"data": [{"id": "[red]served\x1b"}]}
        with lock:
            keywords = {"max_new_tokens": body["max_tokens"], "seeds": [body["seed"]]}
            drawn = attnpin.rollout(model, torch.tensor([body["prompt"]]), **keywords)
        ids, logprobs = (x[drawn.completion_mask].tolist() for x in drawn[::3])
        texts = ["abcdef" if n == 1 else f"w{n}" for n in ids]
        choice = {"logprobs": {"tokens": texts, "token_logprobs": logprobs}}
        return 200, {"choices": [choice | {"token_ids": ids if gives_ids else None}]}

    options = "--prompts", folder / "prompts.txt", "--new-tokens", 5, "--api-key", "key"
    with serving(answer, monkeypatch) as url:
        result = compare(folder, url, *options, "--json")
        stock = compare(folder, f"{url}/v1/", *options, "--stock")
    report = json.loads(result.stdout)
    assert (report["sequences"], report["tokens"], report["identical"]) == (3, 15, 15)
    assert asked[1:4] == [("/v1/completions", "[red]served\x1b", "Bearer key")] * 3
    assert r"sampling from [red]served\x1b" in result.stderr
    assert "The largest gap is on prompt" in stock.stdout


@pytest.mark.parametrize(
    ("status", "reply", "message"),
    [
        (401, b"no\x1b[2J", r"answered 401: no\x1b[2J Give its key with --api-key"),
        (307, b"", "redirects to '/elsewhere'"),
        (200, b"<html>", "unlike an OpenAI-style server"),
        (200, {"data": [{"id": "a"}, {"id": "b"}]}, '["a", "b"]. Name one with --served-model'),
    ],
)
def test_a_server_that_will_not_do_is_an_error(status, reply, message, monkeypatch):
    asked = []
    with serving(lambda path, *_: asked.append(path) or (status, reply), monkeypatch) as url:
        result = compare("model", url)
    assert (result.exit_code, result.stdout, asked) == (2, "", ["/v1/models"])
    assert message in result.stderr
    assert "can't be reached" in compare("model", url).stderr  # now that it has stopped


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ftp://127.0.0.1"], "The URL must be like"),
        (["http://me:secret@127.0.0.1"], "no query or password"),
        (["http://127.0.0.1:port"], "The URL can't be read"),
        (["127.0.0.1:8000"], "A server's URL begins with http://"),
        (["saved.json", "--new-tokens", 3], "are for a server's URL"),
    ],
)
def test_bad_usage_is_refused_before_any_request(arguments, message):
    result = compare("model", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/completions", "/v1/chat/completions/"])
def test_a_url_may_name_any_of_the_routes(tail):
    assert Server(f"http://127.0.0.1/a{tail}", None).url == "http://127.0.0.1/a/v1"


@pytest.mark.exhaustive
def test_a_real_vllm_server_live_and_saved(tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    saved(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "prompts.txt").write_text("w5 w6 w7\nw8\n")
    common = {"max_tokens": 4, "min_p": 0, "n": 2, "seed": 1, "return_token_ids": True}
    plain = {"prompt": "w5 w6", "logprobs": 1}
    talk = {"messages": [{"role": "user", "content": "w7 w8"}], "logprobs": True}
    requests = [("completions", plain), ("completions", plain | {"echo": True})]
    requests += [("chat/completions", talk | {"return_tokens_as_token_ids": x}) for x in (0, 1)]
    options = f"--max-model-len 64 --dtype float32 --kv-cache-memory-bytes {2**22}"
    with server(tmp_path, options) as url, (tmp_path / "saved").open("wb") as file:
        arguments = "--prompts", tmp_path / "prompts.txt", "--new-tokens", 6, "--json"
        reports = [compare(tmp_path, url, *arguments, *more) for more in ([], ["--stock"])]
        for (route, body), stream in itertools.product(requests, (False, True)):
            data = json.dumps(common | body | {"stream": stream, "ignore_eos": True}).encode()
            request = Request(f"{url}/v1/{route}", data, {"Content-Type": "application/json"})
            file.write(urlopen(request).read())
    reports.append(compare(tmp_path, str(tmp_path / "saved"), "--json"))
    assert [x.stderr for x in reports if x.exit_code] == []
    live, stock, read_back = (json.loads(x.stdout) for x in reports)
    assert live["identical"] == live["tokens"] > stock["identical"]
    assert read_back["identical"] == read_back["tokens"] == 8 * 2 * 4
