import numpy as np
import pytest
import tokenizers

from numbaformer.text.demo_sentences import sentence_pairs
from numbaformer.text.pruning import choose_tokens, with_only
from numbaformer.text.tokenizer import Tokenizer

ENGLISH, CHINESE = map(list, zip(*sentence_pairs()[::20], strict=True))
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]


def learned(kind, folder):
    """By the library's own trainers. Its special tokens come last, so that pruning must renumber them."""
    if kind == "ours":
        return Tokenizer.learn(ENGLISH + CHINESE, 900, template="encoder")
    library = getattr(tokenizers, kind)()
    options = {"unk_token": "<unk>"} if "Unigram" in kind else {}
    special = ["[UNK]"] if "WordPiece" in kind else ["<unk>"]
    library.train_from_iterator(
        ENGLISH + CHINESE, 700, special_tokens=special, show_progress=False, **options
    )
    library.add_special_tokens(["<s>", "</s>"])
    marks = [(name, library.token_to_id(name)) for name in ("</s>", "<s>")]
    library.post_processor = tokenizers.processors.RobertaProcessing(*marks)
    library.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder)


@pytest.mark.parametrize(
    "kind", ["ours", "BertWordPieceTokenizer", "ByteLevelBPETokenizer", "SentencePieceUnigramTokenizer"]
)
def test_the_texts_keep_their_pieces_and_new_words_can_still_be_spelled(kind, tmp_path):
    whole, texts = learned(kind, tmp_path), ENGLISH[:5]
    before = whole.encode_batch(texts)
    kept = choose_tokens(whole, np.concatenate(before).tolist(), size=0)
    pruned = with_only(whole, kept)

    assert pruned.vocab_size == len(kept) < 0.8 * whole.vocab_size
    assert [kept[ids].tolist() for ids in pruned.encode_batch(texts)] == before
    for text in ENGLISH[-30:]:
        assert pruned.decode(pruned.encode(text)) == whole.decode(whole.encode(text))
    assert len(kept) < len(choose_tokens(whole, np.concatenate(before).tolist(), size=len(kept) + 10))
