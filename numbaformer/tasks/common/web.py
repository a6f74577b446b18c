"""The settings with which a task writes text in a browser. `web/runtime/` reads them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from numbaformer.inference.sampling_parameters import SamplingParameters
from numbaformer.inference.search import Generation
from numbaformer.tasks.common.writing import ContinuingTask, with_defaults

_TURNS = ("user", " Hi, 你好 "), ("assistant", "Hello.\n"), ("user", "Why?")


def web_rules(search: Mapping[str, Any], rules: Generation) -> dict[str, Any]:
    """How `predict` chooses tokens when it is given no options."""
    usual = with_defaults(search, {}, rules.constraints)
    for limit in ("max_new_tokens", "max_length"):
        usual.pop(limit, None)
    return {**asdict(SamplingParameters(**usual)), **rules.constraints._asdict(), "ends": rules.ends}


def web_chat(task: ContinuingTask) -> dict[str, Any]:
    """The template, with conversations on which the browser checks that its own Jinja agrees with ours."""
    template, turns = str(task.chat_template), [{"role": role, "content": text} for role, text in _TURNS]
    conversations = [] if "strftime_now" in template else [turns[:1], turns]  # the date will be another
    samples = [(messages, task.chat_layout.prompt(messages)) for messages in conversations]
    return {"template": template, "variables": task.chat_variables or {}, "samples": samples}
