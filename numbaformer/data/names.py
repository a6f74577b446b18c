"""What people call their columns. A pattern is matched against a whole name, as `spaced` gives it."""

import re

from numbaformer.text.unicode import composed

_LANGUAGE_NAMES = """
    arabic ar ara  bengali bn  bulgarian bg  cantonese yue  catalan ca  croatian hr  czech cs ces
    chinese mandarin zh zho cmn cn chn hans hant tw  danish da  dutch nl nld  english en eng us gb
    estonian et  finnish fi  french fr fra fre français  german de deu ger deutsch englisch  greek el
    hebrew he  hindi hi hin  hungarian hu  indonesian  irish ga  italian it ita  japanese ja jp jpn
    korean ko kor  latin la  latvian lv  lithuanian lt  malay ms  norwegian nb  persian fa  polish pl pol
    portuguese pt por br  romanian ro  russian ru rus  serbian sr  slovak sk  slovenian sl  swahili sw
    spanish es spa español  swedish sv  tamil ta  thai th  turkish tr  ukrainian uk  urdu ur  welsh cy
    vietnamese vi  中文 汉语 英文 英语
"""
LANGUAGES = set(_LANGUAGE_NAMES.split())

TEXT = "text|sentence|review|comment|tweet|message|content|question|评论|文本"
LABEL = "labels?|gold label|class|category|sentiment|target|标签|类别"
SCORE = ".*(score|similarity|relatedness|relevance|rating|stars|price|amount|分数|评分).*"
PROMPT = "instruction|prompt|question|query|q|问题|指令"
SOURCE = "source|src|input|original|原文"
ANSWER = "answers?|response|completion|output|assistant|回答|答案"
TARGET = "target|tgt|trg|translation|reference|译文"
CHOSEN = "((response|answer) )?chosen( response| answer)?"
CONTEXT = "context|passage|document"

ID = r"(.* )?([pqsu]?ids?|uuid|hash)( .*)?|idx|index|row|no|#|unnamed: \d+|序号|编号"
NOTE = (
    r"(.* )?(date|time|timestamp|year|created|updated|notes?|remarks?|comments?|memo|url|link)( .*)?"
    r"|author|annotator|user ?name|licen[sc]e|attribution|meta(data)?|lang(uage)?|备注|日期|时间"
)
_USUAL = "|".join([TEXT, LABEL, PROMPT, SOURCE, ANSWER, TARGET, *sorted(LANGUAGES)])
_USUAL += "|id|sentences|language|pair|a|b|score|premise|hypothesis|user"


def folded(name: str) -> str:
    """Equal for names that differ only in letter case, spaces or how their accents were saved."""
    return " ".join(composed(name).casefold().split())


def spaced(name: str) -> str:
    """The words and numbers of a name, so that `Sentence_1` and `sentence1` are both `sentence 1`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-zD])", " ", name)  # as in reviewText
    return " ".join(re.findall(r"\d+|[^\s\d_\-().]+", folded(name)))


def matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, spaced(name)) is not None


def is_usual(name: str) -> bool:
    """Whether it is made of words that headers are made of, as `Source text 2` is."""
    words = [word for word in spaced(name).split() if not word.isdecimal()]
    return matches(LABEL, name) or (bool(words) and all(re.fullmatch(_USUAL, word) for word in words))
