"""Texts of many kinds, on which an export finds how far a model's activations reach."""

TEXTS = (
    "Yes.",
    "Why do we work?",
    "A warm, funny and beautifully acted film: the best that I have seen in years!",
    "dull , badly written and far too long . i want those two hours back .",
    "My card hasn't arrived, and I was charged twice. How can I get a refund?",
    "Two children in red coats are playing with a dog on the beach.",
    "A man is cutting an onion while a woman reads the newspaper.",
    "The United Nations was founded in San Francisco in 1945, and moved to New York seven years later.",
    "Shares fell 4.7% to $128.50 on Tuesday, after the company cut its forecast for the third quarter.",
    "Mitochondria make most of a cell's ATP by oxidative phosphorylation (see Fig. 3b).",
    "The tenant shall, within thirty (30) days of written notice, remedy any breach of clause 12.",
    "OMG can't believe it!!! 😂😂 #weekend @everyone lol https://example.com/a?b=1",
    'def mean(values):\n    """The average."""\n    return sum(values) / len(values)\n\nmean([1, 2, 3])',
    '{"name": "Blue Door", "rating": 4.5, "open": true, "tags": ["cafe", "riverside"]}',
    "WARNING: DO NOT OPEN THE COVER WHILE THE MOTOR IS RUNNING",
    "12 + 30 = 42; 2024-03-09 17:45; +44 20 7946 0000",
    "Der Zug nach München hatte gestern fast zwei Stunden Verspätung.",
    "Nous avons passé un très bon séjour, même s'il a plu toute la semaine.",
    "¿Dónde está la estación? Necesito llegar al aeropuerto antes de las ocho.",
    "Сегодня утром в городе выпал первый снег.",
    "房间很干净，服务也很周到，下次还会再来。",
    "太差了！等了三个小时，问题还是没有解决，再也不买了。",
    "北京大学的研究人员星期五发表了一项关于气候变化的新研究。",
    "明日の会議は午後三時からに変更になりました。",
    "The river rises in the hills to the north, and flows for ninety miles before it meets the sea. For "
    "centuries it carried wool and timber to the port, and the towns on its banks grew rich. Then the "
    "railway came. Within a generation the barges were gone, the locks had rotted, and the warehouses stood "
    "empty. Today people come for the walking and the birds. What would the old boatmen have made of that? "
    "Nobody thought to ask them, and the last of them died in the winter of the great flood.",
)
PAIRS = (
    ("When was the bridge built?", "Work began in 1883, and the bridge was opened seven years later."),
    ("A woman is playing the violin.", "Nobody is making music."),
    ("how to boil an egg", "Lower the egg into boiling water, and leave it there for six minutes."),
)
