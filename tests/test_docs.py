import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_the_python_references_snippets_run_in_order():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(snippets), names)
    assert names["logits"].numpy().shape == (3, 100)
    assert names["dq"].shape == (2, 4, 10, 16)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
