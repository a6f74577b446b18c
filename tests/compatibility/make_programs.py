"""How format1/programs.json was made: python tests/compatibility/make_programs.py <a checkout of f496ed4>"""

import json
import re
import sys
from pathlib import Path

TASK_PAGES = "../README", "translate", "classify", "tag", "lm", "mlm", "embed", "pretrained", "recurrent"


def programs(page):
    """A page's first numbaformer commands, and its Python."""
    text = page.read_text("utf-8")
    blocks = [block for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) if "numbaformer" in block]
    python = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    return [list(filter(None, "".join(blocks[:1]).splitlines())), python]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    found = {page: programs(root / "docs" / f"{page}.md") for page in (*TASK_PAGES, "walkthrough", "plots")}
    found |= {page: [[], programs(root / "docs" / f"{page}.md")[1]] for page in ("api", "commands")}
    found |= {path.name: [[], path.read_text("utf-8")] for path in sorted(root.glob("examples/*.py"))}
    text = json.dumps(found, indent=1, ensure_ascii=False)
    (Path(__file__).parent / "format1" / "programs.json").write_text(text + "\n", "utf-8")
