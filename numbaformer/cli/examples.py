"""The examples that end each command's `--help`."""

EXAMPLES = {
    "demo": ["demo --out demo"],
    "train": [
        "train translate train.en train.de --out translator --epochs 10",
        "train classify reviews.csv --from sentence-transformers/all-MiniLM-L6-v2 --out sentiment",
        "train chat answers.csv --from HuggingFaceTB/SmolLM2-135M-Instruct --lora 8 --out helper",
        "mpiexec -n 4 numbaformer train lm book.txt --out writer --minutes 30",
    ],
    "predict": [
        "predict translator test.en --beams 5",
        "predict sentiment reviews.csv --columns text --out labelled.csv",
        "predict openai/whisper-base talk.mp3 --out talk.srt",
    ],
    "chat": ['chat HuggingFaceTB/SmolLM2-135M-Instruct --precision int8 --system "Answer briefly."'],
    "serve": ["serve HuggingFaceTB/SmolLM2-135M-Instruct --precision int8"],
    "embed": ["embed sentence-transformers/all-MiniLM-L6-v2 sentences.txt --out vectors.npy"],
    "evaluate": ["evaluate translator test.en test.de --beams 5"],
    "distil": [
        "distil sentiment reviews.csv --out small --valid test.csv",
        "distil translator train.en --speedup 3 --out quick",
    ],
    "quantize": ["quantize HuggingFaceTB/SmolLM2-135M-Instruct --precision int4 --out chat-int4"],
    "export": ["export translator --out translator-onnx --int8"],
    "check": ["check --precision bfloat16 --examples 100"],
    "plot": ["plot history translator --out history.png"],
    "plot attention": [
        'plot attention demo/model "Why do we work?" --out cross.png',
        'plot attention distilbert/distilgpt2 "The cat sat on the mat" --layer 5 --head 12 --out head.png',
    ],
    "plot positions": ["plot positions --out positions.png", "plot positions demo/model --out positions.png"],
    "plot confusion": ["plot confusion sentiment test.csv --out confusion.png"],
    "plot reliability": ["plot reliability sentiment test.csv --out reliability.png"],
    "plot history": ["plot history translator translator-lstm --against minutes --out race.png"],
}


def epilog(command: str) -> str:
    """The backspace keeps the help's formatter from joining the lines."""
    lines = [line if "numbaformer" in line else f"numbaformer {line}" for line in EXAMPLES[command]]
    return f"\b\nExample{'s' * (len(lines) > 1)}:\n" + "\n".join(f"  {line}" for line in lines)
