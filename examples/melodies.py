"""A language model over notes, not words: it learns from synthetic tunes, and writes new ones.

Usage: python examples/melodies.py
"""

import numpy as np

import numbaformer as nf

NOTES = "CDEFGABc"  # one octave, in ABC notation; a note's id is its place here
BAR, START, END = range(len(NOTES), len(NOTES) + 3)


def tune(rng: np.random.Generator) -> list[int]:
    """Four bars: a motif that moves by steps, the same a step higher, the motif again, and a cadence."""
    motif = 3 + np.cumsum([0, *rng.choice([-1, 1], 3)])
    return [START, *motif, BAR, *(motif + 1), BAR, *motif, BAR, 4, 2, 1, 0, END]


def main() -> None:
    rng = np.random.default_rng(0)
    config = nf.Config(
        vocab_size=END + 1,
        width=32,
        heads=4,
        ffn_width=64,
        decoder_layers=2,
        dropout=0.0,
        norm="pre",
        positions="rotary",
    )
    model = nf.LanguageModel(config)
    trainer = nf.Trainer(model, nf.AdamW(lr=1e-2, schedule=nf.schedules.linear_decay(20, 400)))
    for step in range(400):
        loss = trainer.step([tune(rng) for _ in range(16)])
        if step % 133 == 0:
            print(f"step {step}: loss {loss:.3f}")
    for ids in nf.generate(model, [[START]] * 4, max_new_tokens=30, end=END, temperature=0.7):
        print("tune:", "".join(f"{NOTES}|??"[i] for i in ids))


if __name__ == "__main__":
    main()
