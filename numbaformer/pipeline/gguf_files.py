"""What an export for llama.cpp and Ollama holds: the GGUF file, Ollama's Modelfile, and a README."""

import json
import re
from contextlib import suppress
from pathlib import Path

from numbaformer.errors import InputError
from numbaformer.files import staged_folder
from numbaformer.models import Model
from numbaformer.pipeline.blueprint import Blueprint
from numbaformer.tasks.base import Task
from numbaformer.tasks.common.writing import ContinuingTask
from numbaformer.text.chat import ChatLayout

_README = """\
# {name}

A language model in GGUF. In this folder, run it with llama.cpp or with Ollama:

```sh
{program} -m {name}.gguf
ollama create {name} -f Modelfile && ollama run {name}
```
"""
_PARAMETERS = {  # Ollama's name for each of ours, and our default, which is not Ollama's
    "temperature": ("temperature", 0),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 0),
    "repetition_penalty": ("repeat_penalty", 1),
}
_SLOT = "\U000f0000"  # stands for a message's content
_TEMPLATE = (
    "{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
    '{{{{ range .Messages }}}}{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{after_user}'
    '{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}'
)


def write_gguf_files(folder: Path, task: Task, model: Model, blueprint: Blueprint, int8: bool) -> Path:
    """Returns the GGUF file, which is named after the folder."""
    from numbaformer.pretrained.gguf import ARCHITECTURES, Text, write_gguf

    family, rules = blueprint.family, task.generation
    if family is None or rules is None or not isinstance(task, ContinuingTask):
        found = f"a {family.model_type} model" if family else "one of numbaformer's own models"
        raise InputError(
            f"GGUF is written for language models that stem from {', '.join(ARCHITECTURES)}. "
            f"This is {found}, for the task {task.name}: export it as ONNX"
        )
    Blueprint(model.config, blueprint.origin).check_builds(task, model)
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-") or "model"
    text = Text(task.tokenizer, rules.ends, task.chat_template, task.chat_variables or {})
    with staged_folder(folder) as staging:
        write_gguf(staging / f"{name}.gguf", family, task.hub_head, model, text, int8)
        (staging / "Modelfile").write_bytes(_modelfile(name, task).encode())
        program = "llama-cli" if task.chat_template else "llama-completion"
        (staging / "README.md").write_text(_README.format(name=name, program=program), encoding="utf-8")
    return folder / f"{name}.gguf"


def _modelfile(name: str, task: ContinuingTask) -> str:
    lines = [f"FROM ./{name}.gguf"]
    for ours, (theirs, default) in _PARAMETERS.items():
        lines.append(f"PARAMETER {theirs} {task.search.get(ours) or default}")
    if task.chat_template:
        with suppress(InputError, ValueError):  # Ollama is then left to read the file's own template
            lines.append(f'TEMPLATE """{_go_template(task.chat_layout)}"""')
    return "\n".join(lines) + "\n"


def _go_template(layout: ChatLayout) -> str:
    """Ollama's templates are Go's. This one holds the text that the model's own puts round each message."""

    def around(*roles: str) -> list[str]:
        text = layout.text([{"role": role, "content": _SLOT} for role in roles])
        return [f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" for part in text.split(_SLOT)]

    opening, after_user, after_answer, after_last = around("user", "assistant", "user")
    before_system, after_system, _ = around("system", "user")
    if after_last != after_user:
        raise ValueError("the last turn is laid out in a way of its own")
    parts = {"before_system": before_system, "after_system": after_system, "opening": opening}
    template = _TEMPLATE.format(after_user=after_user, after_answer=after_answer, **parts)
    return template.replace('{{ "" }}', "")
