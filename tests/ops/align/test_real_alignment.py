"""wav2vec2's alignments of real clips, and an hour of made-up speech."""

import itertools
import json
import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fastctc
from benchmarks.alignment_picture import DOCS, examples, run_example
from devtools.cases.align import assert_best, load_peer, spoken_case

MODEL = "facebook/wav2vec2-base-960h"
HOP, BOUNDARY = 320, 4  # the samples of a frame, and the class of "|"


@pytest.fixture(scope="module")
def speech(data_folder):
    """The model with its processor, and each clip's audio, log-probabilities and target."""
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
    return (model, processor), clips


@pytest.fixture
def in_windows(monkeypatch):
    """The logits from the example for long recordings."""
    pytest.importorskip("librosa")
    pytest.importorskip("transformers")
    folder = DOCS.parent / "examples"
    monkeypatch.syspath_prepend(folder)
    listen = runpy.run_path(str(folder / "subtitles.py"))["listen"]
    return lambda audio, model, processor: listen(model, processor, audio)[0]


def word_frames(x, target, **options):
    """Each word's start and end."""
    labels, scores = fastctc.forced_align(x[None], target[None], **options)
    runs = itertools.groupby(
        fastctc.merge_tokens(labels[0], scores[0]), lambda s: s.token != BOUNDARY
    )
    words = [list(spans) for is_word, spans in runs if is_word]
    return torch.tensor([(word[0].start, word[-1].end) for word in words])


@pytest.mark.release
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


@pytest.mark.release
def test_words_keep_their_times_in_one_recording(speech, in_windows):
    """The model hears the joined audio in windows that ignore where the clips end."""
    listener, clips = speech
    audios, xs, targets = zip(*clips, strict=True)
    logits = in_windows(torch.cat(audios).numpy(), *listener)
    alone = [word_frames(x, target) for x, target in zip(xs, targets, strict=True)]

    def shifted(lengths):
        return torch.cat(
            [w + n for w, n in zip(alone, itertools.accumulate([0, *lengths]), strict=False)]
        )

    assert torch.equal(word_frames(torch.cat(xs), torch.cat(targets)), shifted(map(len, xs)))
    joined = word_frames(logits, torch.cat(targets), from_logits=True)
    gaps = (joined - shifted(len(audio) // HOP for audio in audios)).abs()
    print(f"{len(gaps)} words; edges by frames apart: {gaps.flatten().bincount().tolist()}")
    assert (gaps <= 1).double().mean() > 0.99
    assert gaps.max() <= 2


@pytest.mark.parametrize("samples", [400, 750 * HOP, 751 * HOP + 79, 3_600 * 16_000 + 123])
def test_the_recipe_for_long_recordings_does_not_drift(samples, in_windows):
    """This model has wav2vec2's frames, and says at which sample each one starts."""

    def model(heard):
        return SimpleNamespace(logits=heard.unfold(0, 400, HOP)[None, :, 0])

    def processor(heard, **_):
        return SimpleNamespace(to=lambda device: dict(heard=heard))

    model.config = SimpleNamespace(inputs_to_logits_ratio=HOP)
    audio = torch.arange(samples, dtype=torch.int32)
    starts = in_windows(audio, model, processor)
    assert torch.equal(starts, model(audio).logits[0])


@pytest.mark.release
def test_a_wildcard_takes_the_words_that_the_transcript_leaves_out(speech):
    _, log_probs, target = speech[1][0]
    logits = log_probs + 10  # as a model's are, these are far from normalised
    boundaries = (target == BOUNDARY).nonzero()[:, 0]
    partial = torch.cat([target[: boundaries[1] + 1], torch.tensor([-1]), target[boundaries[-3] :]])
    found = word_frames(logits, partial, from_logits=True, wildcard=-1)
    whole = word_frames(log_probs, target)
    assert torch.equal(found[[0, 1, -2, -1]], whole[[0, 1, -2, -1]])
    assert found[2, 0] <= whole[2, 0] < whole[-3, 1] <= found[2, 1]


@pytest.mark.release
def test_the_manuals_example_prints_what_it_shows(data_folder, capsys, calls):
    run_example(data_folder / "speech" / "LJ001-0008.flac")
    shown = re.search(r"```text\n(.*?)```", (DOCS / "alignment.md").read_text(), re.DOTALL)[1]
    assert capsys.readouterr().out == shown
    assert calls == [("cpu", "align")]


@pytest.mark.release
def test_the_manuals_example_exposes_a_wrong_transcript(data_folder, capsys):
    clip, code = data_folder / "speech" / "LJ001-0008.flac", examples()[0]
    with pytest.raises(ValueError, match="only capital letters"):
        run_example(clip, code.replace("NEVER", "never"))
    run_example(clip, code.replace("NEVER", "MOSTLY"))
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [word for *_, score, word in lines if float(score) < 0.5] == ["MOSTLY"]


@pytest.mark.release
def test_an_hour_whose_transcript_goes_wrong():
    x, targets, _ = spoken_case(180_000, 32, 50_000)
    targets[0, 20_000:] = targets[0, 20_000:].flip(0)
    assert_best(fastctc.forced_align(x, targets), x, targets)
