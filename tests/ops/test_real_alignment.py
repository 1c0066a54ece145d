"""wav2vec2's alignments of real clips, and an hour of made-up speech."""

import itertools
import json
import re

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fastctc
from align_cases import assert_best, load_peer, spoken_case
from benchmarks.alignment_picture import DOCS, run_example

pytestmark = pytest.mark.release

MODEL = "facebook/wav2vec2-base-960h"
HOP, BOUNDARY = 320, 4  # the samples of a frame, and the class of "|"


@pytest.fixture(scope="module")
def speech(data_folder):
    """A function from audio to log-probabilities, and each clip's audio, those, and its target."""
    import soundfile
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL).eval()

    @torch.no_grad()
    def listen(audio):
        values = processor(audio.numpy(), sampling_rate=16_000, return_tensors="pt")
        return model(**values).logits[0].log_softmax(-1)

    clips = []
    for line in (data_folder / "speech" / "manifest.jsonl").read_text().splitlines():
        clip = json.loads(line)
        audio, _ = soundfile.read(data_folder / "speech" / clip["audio"], dtype="float32")
        audio = torch.from_numpy(audio[: len(audio) // HOP * HOP])
        target = torch.tensor([*processor.tokenizer(clip["text"]).input_ids, BOUNDARY])
        clips.append((audio, listen(audio), target))
    return listen, clips


def word_frames(x, target):
    """Each word's start and end."""
    labels, scores = fastctc.forced_align(x[None], target[None])
    runs = itertools.groupby(
        fastctc.merge_tokens(labels[0], scores[0]), lambda s: s.token != BOUNDARY
    )
    words = [list(spans) for is_word, spans in runs if is_word]
    return torch.tensor([(word[0].start, word[-1].end) for word in words])


def test_the_same_paths_as_ctc_forced_aligner(speech, calls):
    if (peer := load_peer()) is None:
        pytest.skip("needs `pip install --no-deps ctc-forced-aligner`")
    _, xs, targets = zip(*speech[1], strict=True)
    lengths = [list(map(len, part)) for part in (xs, targets)]
    labels, scores = fastctc.forced_align(
        pad_sequence(xs, True), pad_sequence(targets, True), *lengths
    )
    assert calls == [("cpu", "align")]
    for b, (x, target) in enumerate(zip(xs, targets, strict=True)):
        theirs = peer(x[None], target[None])
        assert torch.equal(labels[b, : len(x)], theirs[0][0])
        assert torch.equal(scores[b, : len(x)], theirs[1][0])


def test_words_keep_their_times_in_one_recording(speech):
    """The model hears the joined audio in windows that ignore where the clips end."""
    listen, clips = speech
    audios, xs, targets = zip(*clips, strict=True)
    audio, window, context, pieces = torch.cat(audios), 750, 100, []
    for first in range(0, len(audio) // HOP, window):
        start = max(first - context, 0)
        heard = listen(audio[start * HOP : (first + window + context) * HOP])
        pieces.append(heard[first - start :][:window])
    alone = [word_frames(x, target) for x, target in zip(xs, targets, strict=True)]

    def shifted(lengths):
        return torch.cat(
            [w + n for w, n in zip(alone, itertools.accumulate([0, *lengths]), strict=False)]
        )

    assert torch.equal(word_frames(torch.cat(xs), torch.cat(targets)), shifted(map(len, xs)))
    joined = word_frames(torch.cat(pieces), torch.cat(targets))
    gaps = (joined - shifted(len(audio) // HOP for audio in audios)).abs()
    print(f"{len(gaps)} words; edges by frames apart: {gaps.flatten().bincount().tolist()}")
    assert (gaps <= 1).double().mean() > 0.99
    assert gaps.max() <= 2


def test_the_manuals_example_prints_what_it_shows(data_folder, capsys, calls):
    run_example(data_folder / "speech" / "LJ001-0008.flac")
    shown = re.search(r"```text\n(.*?)```", (DOCS / "alignment.md").read_text(), re.DOTALL)[1]
    assert capsys.readouterr().out == shown
    assert calls == [("cpu", "align")]


def test_an_hour_whose_transcript_goes_wrong():
    x, targets, _ = spoken_case(180_000, 32, 50_000)
    targets[0, 20_000:] = targets[0, 20_000:].flip(0)
    assert_best(fastctc.forced_align(x, targets), x, targets)
