"""A short job from a file to an export, in one process. Every platform runs it."""

from pathlib import Path

WORDS = {"one": "一", "two": "二", "three": "三", "four": "四"}
TINY = "--width 32 --heads 2 --ffn-width 64 --layers 1 --tokenizer characters"


def test_train_export_and_predict_under_chinese_names(command):
    pairs = [(f"{a} {b}", WORDS[a] + WORDS[b]) for a in WORDS for b in WORDS]
    Path("数据 集").mkdir()
    Path("数据 集/句子.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), encoding="utf-8")
    data, sources = "数据 集/句子.tsv", "".join(f"{a}\n" for a, _ in pairs)
    trained = command(
        f"train translate --out 模型 {TINY} --steps 300 --batch-size 16 --lr 0.01", data, "--valid", data
    )
    assert trained.status == 0, trained.errors
    assert command("export 模型 --out 导出").status == 0
    for model in ("模型", "导出"):
        assert command(f"predict {model}", stdin=sources).output.split() == [b for _, b in pairs]
