"""Synthetic English-Chinese sentence pairs, for a demonstration that needs no download."""

from itertools import product

HELD_OUT = "Why do we work?", "为什么我们要工作？"

_SUBJECTS = {
    "I": "我", "you": "你", "we": "我们", "they": "他们", "he": "他", "she": "她",
    "the teacher": "老师", "the students": "学生们", "the children": "孩子们", "my friend": "我的朋友",
}  # fmt: skip
_THIRD_PERSON = ("he", "she", "the teacher", "my friend")
_VERBS = {
    "work": "工作", "learn": "学习", "sleep": "睡觉", "eat": "吃饭", "sing": "唱歌", "dance": "跳舞",
    "run": "跑步", "swim": "游泳", "read": "看书", "travel": "旅行", "rest": "休息", "cook": "做饭",
}  # fmt: skip
_ADVERBS = {
    "": "",
    " here": "在这里",
    " at home": "在家",
    " every day": "每天",
}  # they precede a Chinese verb
_PATTERNS = {
    "{subject} {verb}{s}{adverb}.": "{subject}{adverb}{verb}。",
    "{subject} {do} not {verb}{adverb}.": "{subject}不{adverb}{verb}。",
    "{subject} like{s} to {verb}{adverb}.": "{subject}喜欢{adverb}{verb}。",
    "{subject} want{s} to {verb}{adverb}.": "{subject}想{adverb}{verb}。",
    "{do} {subject} {verb}{adverb}?": "{subject}{adverb}{verb}吗？",
    "why {do} {subject} {verb}{adverb}?": "为什么{subject}要{adverb}{verb}？",
}


def sentence_pairs() -> list[tuple[str, str]]:
    """Every sentence of the grammar with its translation, except `HELD_OUT`."""
    pairs = []
    for pattern, subject, verb, adverb in product(_PATTERNS, _SUBJECTS, _VERBS, _ADVERBS):
        s, do = ("s", "does") if subject in _THIRD_PERSON else ("", "do")
        english = pattern.format(subject=subject, verb=verb, adverb=adverb, s=s, do=do)
        chinese = _PATTERNS[pattern].format(
            subject=_SUBJECTS[subject], verb=_VERBS[verb], adverb=_ADVERBS[adverb]
        )
        pairs.append((english[0].upper() + english[1:], chinese))
    return [pair for pair in pairs if pair != HELD_OUT]
