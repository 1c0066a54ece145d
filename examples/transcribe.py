"""Transcribes audio files with a model that `python -m fastctc.train speech` has written.

python -m fastctc.train speech --manifest clips.jsonl --steps 200 --out runs/speech
python examples/transcribe.py runs/speech/model 0001.flac 0002.flac
"""

import argparse
from pathlib import Path

import torch

from clips import read_audio
from fastctc.train.speech import Transcriber


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder `model` of a run")
    parser.add_argument("audio", type=Path, nargs="+")
    parser.add_argument(
        "--tokenizer", type=Path, help="the SentencePiece model, if the run had one"
    )
    parser.add_argument("--language", default="<nolang>", help="a tag, such as <eng>")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    transcriber = Transcriber(options.model, tokenizer=options.tokenizer, device=device)
    for path in options.audio:
        audio = torch.from_numpy(read_audio(path))
        print(f"{path}\t{transcriber(audio, language=options.language)}")


if __name__ == "__main__":
    main()
