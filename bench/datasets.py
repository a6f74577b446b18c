"""The public data sets, as files that the commands take. Private formats are converted."""

import gzip
from pathlib import Path

Files = tuple[list[Path], list[Path], list[Path]]  # to train on, to validate on, and to score


def files(name: str, data: Path, scratch: Path) -> Files:
    def lines(path: str) -> list[str]:
        return gzip.decompress((data / path).read_bytes()).decode().split("\n")

    def written(path: str, text: str) -> list[Path]:
        (scratch / path).write_bytes(text.encode())
        return [scratch / path]

    if name == "multi30k":
        parts = "train", "val", "test_2016_flickr"
        train, valid, test = ([data / name / f"{part}.{side}.gz" for side in ("en", "de")] for part in parts)
        return train, valid, test
    if name == "sst2":  # a label, a space and the text
        train, valid = (
            written(
                f"sst2.{part}.tsv",
                "\n".join(row.replace(" ", "\t", 1) for row in lines(f"sst2/stsa.binary.{part}.gz")),
            )
            for part in ("train", "dev")
        )
    elif name == "weibo_ner":  # each character carries its place in its word
        train, valid = (
            written(
                f"weibo.{part}.conll",
                "\n".join(
                    row and row[0] + row[row.index("\t") :]
                    for row in lines(f"{name}/weiboNER_2nd_conll.{part}.gz")
                ),
            )
            for part in ("train", "dev")
        )
    elif name == "tinyshakespeare":  # nanoGPT's split
        text = "\n".join(lines(f"{name}/input.txt.gz"))
        train, valid = (
            written("plays.train.txt", text[:1_003_854]),
            written("plays.valid.txt", text[1_003_854:]),
        )
    else:
        train, valid = ([data / name / file] for file in _AS_PUBLISHED[name])
    return train, valid, valid


_AS_PUBLISHED = {
    "tatoeba_cmn_eng": ("train.tsv.gz", "valid.tsv.gz"),
    "sick": ("SICK_train.txt.gz", "SICK_trial.txt.gz"),
    "wnut17": ("wnut17train.conll.gz", "emerging.dev.conll.gz"),
    "chnsenticorp_htl": ("train.csv.gz", "valid.csv.gz"),
}
