"""Real servers on loopback, each a process of its own, over tiny random models."""

import re
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import openai
import pytest

import numbaformer as nf
from numbaformer.server.service import Service
from tests.pretrained.checkpoints import edit, make
from tests.tasks.test_chat import TEMPLATE

MODELS = {
    "chat": ("Qwen2", "ForCausalLM", {"max_position_embeddings": 2048}),
    "lm": ("GPT2", "LMHeadModel", {}),
    "translate": ("Bart", "ForConditionalGeneration", {"max_position_embeddings": 200}),
    "classify": ("Bert", "ForSequenceClassification", {"id2label": {0: "<b>good</b>", 1: "坏"}}),
    "score": ("Bert", "ForSequenceClassification", {"id2label": {0: "LABEL_0"}}),
    "tag": ("Bert", "ForTokenClassification", {}),
    "mlm": ("Bert", "ForMaskedLM", {}),
    "embed": ("Bert", "Model", {}),
}


@contextmanager
def serving(folder, *options):
    words = [sys.executable, "-m", "numbaformer", "serve", folder, "--port", "0", "--threads", "1", *options]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            while "Serving" not in (line := process.stderr.readline()):
                assert line, said
                said.append(line)
            url = re.search(r"http\S+", line)[0]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
                yield SimpleNamespace(
                    url=url, port=int(url.rpartition(":")[2]), client=client, process=process
                )
        finally:
            process.kill()


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for task, (family, head, changes) in MODELS.items():
        make(root / task, family, head, **changes)
    edit(
        root / "chat",
        "tokenizer_config.json",
        chat_template="{{ mood }}" + TEMPLATE,
        additional_special_tokens=["<s>", "</s>"],
    )
    edit(root / "translate", "generation_config.json", max_length=12, _from_model_config=False)
    return root


@pytest.fixture(scope="module")
def served(folders):
    """A task's server, with the same model in this process as its `pipe`."""
    started = {}
    with ExitStack() as stack:

        def served(task):
            if task not in started:
                started[task] = stack.enter_context(serving(folders / task))
                started[task].pipe = nf.load(folders / task)
            return started[task]

        yield served


@pytest.fixture
def in_process(folders):
    """Starts a task's service with no socket in front of it, which is quicker than a process."""
    with ExitStack() as stack:
        yield lambda task: stack.enter_context(closing(Service(nf.load(folders / task), str(task))))
