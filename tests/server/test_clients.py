"""Other people's clients against real servers, each with its defaults but for the address and the key.

They are imported by the tests that use them, since that takes seconds.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import httpx
import numpy as np
import openai
import pydantic
import pytest

import numbaformer as nf
from tests.server.clients import user
from tests.server.conftest import serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

KEY = {"Authorization": "Bearer key"}
DOCUMENTS = ["a", "b c", "d e f"]
LONG = "a b c. " * 500
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; }} }}
}}
"""


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "北京"]
    is_hot: bool


def weather(city: Literal["Oslo", "北京"]) -> str:
    """Today's weather."""
    return f"It snows in {city}."


@pytest.fixture(scope="module", autouse=True)
def nothing_leaves_this_machine():
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a client asked for {host}"
        return resolve(host, *arguments, **options)

    encodings = Path(find_spec("llama_index.core").origin).parent / "_static" / "tiktoken_cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        patch.setenv("TIKTOKEN_CACHE_DIR", str(encodings))
        patch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        patch.setenv("LITELLM_MODE", "PRODUCTION")  # in which it reads no .env file
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield


@pytest.fixture(scope="module")
def servers(folders):
    options = {"chat": (), "embed": (), "splitting": ("--split-long-inputs",)}
    started = {}
    with ExitStack() as stack:

        def server(name):
            if name not in started:
                folder = folders / ("chat" if name == "chat" else "embed")
                started[name] = stack.enter_context(serving(folder, "--api-key", "key", *options[name]))
                started[name].pipe, started[name].base = nf.load(folder), f"{started[name].url}/v1"
            return started[name]

        yield server


def answer_to(server, text):
    return server.pipe.chat(user(text), max_new_tokens=9)


def test_openai_parses_an_answer_and_a_tools_arguments(servers):
    chat, asked = servers("chat").client.chat.completions, {"model": "", "messages": user("hi")}
    assert isinstance(chat.parse(**asked, response_format=Weather).choices[0].message.parsed, Weather)
    with chat.stream(**asked, response_format=Weather) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Weather)
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**asked, response_format=Weather, max_tokens=5)

    tools = [openai.pydantic_function_tool(Weather)]
    message = chat.parse(**asked, tools=tools, tool_choice=tools[0]).choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    messages = [*user("hi"), message, {"role": "tool", "tool_call_id": call.id, "content": "Snow."}]
    final = chat.parse(model="", messages=messages, tools=tools, response_format=Weather).choices[0].message
    assert isinstance(final.parsed or final.tool_calls[0].function.parsed_arguments, Weather)


def test_langchain_chats_with_schemas_and_tools(servers):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI, OpenAI

    server = servers("chat")
    model = ChatOpenAI(model="any", base_url=server.base, api_key="key")
    assert model.invoke("hi", max_tokens=9).content == answer_to(server, "hi")
    assert "".join(each.content for each in model.stream("hi", max_tokens=9)) == answer_to(server, "hi")
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Weather, method=method).invoke("hi"), Weather)

    asked = model.bind_tools([tool(weather)], tool_choice="weather").invoke("hi")
    result = tool(weather).invoke(asked.tool_calls[0])
    assert result.content.startswith("It snows in")
    assert model.bind_tools([tool(weather)]).invoke([HumanMessage("hi"), asked, result], max_tokens=9).content

    prompts = [f"{number}" for number in range(21)]  # it sends 20 at a time
    assert len(OpenAI(base_url=server.base, api_key="key", max_tokens=2).batch(prompts)) == 21
    with pytest.raises(openai.NotFoundError, match="use_responses_api=False"):
        ChatOpenAI(base_url=server.base, api_key="key", use_responses_api=True).invoke("hi")


def test_langchains_embeddings_name_their_setting_and_then_take_a_whole_batch(servers):
    from langchain_openai import OpenAIEmbeddings

    server, texts = servers("embed"), [f"{'a ' * (1 + i % 9):4000}" for i in range(1000)]
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(base_url=server.base, api_key="key").embed_documents([LONG] * 150)
    embedder = OpenAIEmbeddings(base_url=server.base, api_key="key", check_embedding_ctx_length=False)
    np.testing.assert_allclose(embedder.embed_documents(texts), server.pipe.embed(texts), atol=1e-6)


def test_llamaindex_indexes_its_own_chunks_or_is_told_their_size(servers):
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai import OpenAIEmbedding

    def index(server):
        embedder = OpenAIEmbedding(api_base=server.base, api_key="key")
        return VectorStoreIndex.from_documents(
            [Document(text=LONG), Document(text="d e")], embed_model=embedder
        )

    with pytest.raises(openai.BadRequestError, match=r"chunk_size=\d+"):
        index(servers("embed"))
    assert index(servers("splitting")).as_retriever().retrieve("d e")[0].text == "d e"


def test_llamaindex_completes_chats_and_calls_tools(servers):
    from llama_index.core.llms import ChatMessage
    from llama_index.core.prompts import PromptTemplate
    from llama_index.core.tools import FunctionTool
    from llama_index.llms.openai_like import OpenAILike

    server = servers("chat")
    address = {"model": "any", "api_base": server.base, "api_key": "key"}
    assert [OpenAILike(**address).complete("hi", temperature=0).text] == server.pipe.predict(
        ["hi"], max_new_tokens=16, chat=False
    )
    model = OpenAILike(**address, is_chat_model=True, is_function_calling_model=True)
    *_, last = model.stream_chat([ChatMessage(content="hi")], max_tokens=9, temperature=0)
    assert last.message.content == answer_to(server, "hi")
    assert isinstance(model.structured_predict(Weather, PromptTemplate("hi")), Weather)
    called = model.predict_and_call([FunctionTool.from_defaults(weather)], "hi", tool_required=True)
    assert called.response.startswith("It snows in")


def test_litellm_chats_embeds_and_reranks(servers):
    import litellm

    litellm.telemetry = False
    chat, embed = servers("chat"), servers("embed")
    asked = {"model": "openai/any", "api_base": chat.base, "api_key": "key", "messages": user("hi")}
    assert litellm.completion(**asked, max_tokens=9).choices[0].message.content == answer_to(chat, "hi")
    Weather.model_validate_json(
        litellm.completion(**asked, response_format=Weather).choices[0].message.content
    )
    tools = [openai.pydantic_function_tool(Weather)]
    chunks = list(litellm.completion(**asked, tools=tools, tool_choice=tools[0], stream=True))
    [call] = litellm.stream_chunk_builder(chunks).choices[0].message.tool_calls
    Weather.model_validate_json(call.function.arguments)

    found = litellm.embedding("openai/any", DOCUMENTS, api_base=embed.base, api_key="key").data
    np.testing.assert_allclose([each["embedding"] for each in found], embed.pipe.embed(DOCUMENTS), atol=1e-6)
    for provider in ("cohere", "hosted_vllm", "jina_ai"):
        ranked = litellm.rerank(f"{provider}/any", "b", DOCUMENTS, api_base=embed.url, api_key="key").results
        assert [each["index"] for each in ranked] == [index for index, _ in embed.pipe.rank("b", DOCUMENTS)]


def test_both_of_coheres_clients_rerank(servers):
    import cohere

    server = servers("embed")
    [(best, _)] = server.pipe.rank("b", DOCUMENTS, top_k=1)
    for kind in (cohere.Client, cohere.ClientV2):
        [found] = (
            kind("key", base_url=server.url)
            .rerank(model="any", query="b", documents=DOCUMENTS, top_n=1)
            .results
        )
        assert (found.index, 0 <= found.relevance_score <= 1) == (best, True)
    with pytest.raises(cohere.NotFoundError, match="must not end in /v1"):
        cohere.ClientV2("key", base_url=server.base).rerank(model="any", query="b", documents=DOCUMENTS)


@pytest.fixture
def behind_nginx(servers, tmp_path):
    """A client of the chat model, through an nginx with no settings but `proxy_pass`."""
    if not (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs nginx on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, url=servers("chat").url))
    with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            deadline = time.monotonic() + 30
            while not (tmp_path / "nginx.pid").exists():  # which it writes once it listens
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.01)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
                yield client
        finally:
            process.terminate()


def test_the_page_works_behind_nginx_and_still_needs_its_key(behind_nginx):
    own, body = {"Origin": str(behind_nginx.base_url)}, {"messages": user("hi"), "max_tokens": 2}

    def status(**headers):
        return behind_nginx.post("/v1/chat/completions", json=body, headers=headers).status_code

    assert behind_nginx.get("/").status_code == 200
    assert (status(**own, **KEY), status(**own)) == (200, 401)
    assert status(**KEY, Origin="https://other.example", **{"Sec-Fetch-Site": "cross-site"}) == 403


def test_a_stream_tells_nginx_not_to_buffer_it_and_arrives_whole(behind_nginx, servers):
    body = {"messages": user("hi"), "max_tokens": 9, "stream": True}
    direct = httpx.post(f"{servers('chat').base}/chat/completions", json=body, headers=KEY)
    assert direct.headers["X-Accel-Buffering"] == "no"
    with behind_nginx.stream("POST", "/v1/chat/completions", json=body, headers=KEY) as response:
        *events, done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    text = "".join(json.loads(each)["choices"][0]["delta"].get("content", "") for each in events)
    assert (text, done) == (answer_to(servers("chat"), "hi"), "[DONE]")


@pytest.mark.parametrize(
    ("name", "paths"),
    [("chat", "completions|predict|models|health|attention"), ("embed", "v2|embed|predict")],
)
def test_schemathesis_finds_no_fault_of_the_servers_and_no_response_outside_the_schema(
    name, paths, servers, tmp_path
):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    words = [sys.executable, "-m", "schemathesis.cli", "run", f"{servers(name).url}/openapi.json"]
    words += ["--header", "Authorization: Bearer key", "--checks", checks, "--include-path-regex", paths]
    words += ["--phases", "fuzzing", "--max-examples", "15", "--seed", "0", "--generation-database", "none"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
