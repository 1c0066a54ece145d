"""A manifest's line gives the sound that it means, or is named before training."""

import math

import pytest
import torch

from fastctc.train.errors import UserError
from reader_cases import encode, speech_task
from train_cases import EXACT, attempt, flags, tones, train, write_audio, write_lines

manifest = pytest.importorskip("fastctc.train.speech.manifest")
pytest.importorskip("soundfile")

LOW = tones(2, pitch=100).float()
HIGH = tones(2, pitch=250).float()


def heard(folder, name, **fields):
    path = write_lines(folder / "m.jsonl", [dict(audio=name, text="a", **fields)])
    (entry,) = manifest.read_entries(path)
    return entry.load()


@pytest.mark.parametrize(
    ("selector", "wanted"), [(1, HIGH), (0, LOW), ("1", HIGH), ([0, 2], LOW / 2)], ids=range(4)
)
def test_the_selected_channel(tmp_path, selector, wanted):
    name = write_audio(tmp_path / "a.wav", torch.stack([LOW, HIGH, 0 * LOW], 1))
    assert torch.equal(heard(tmp_path, name, channel_selector=selector), wanted)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(channel_selector=2), "asks for channel 2, but"),
        (dict(channel_selector="left"), "must be a channel counted from 0"),
        (dict(channel=1), '"channel" is ambiguous'),
        (dict(start=500, end=1500), "no part from 500 to 1500 s"),
        (dict(start=1, end=0.5), "no part from 1 to 0.5 s"),
        (dict(start="0:01"), '"start" must be a finite number'),
        (dict(start=0, end=2, duration=1), "add up to another time"),
    ],
)
def test_a_line_whose_sound_is_unclear(tmp_path, fields, cause):
    name = write_audio(tmp_path / "a.wav", torch.stack([LOW, HIGH], 1))
    with pytest.raises(UserError, match=f"m.jsonl:1: .*{cause}"):
        heard(tmp_path, name, **fields)


def test_channels_that_cancel(tmp_path, capsys):
    name = write_audio(tmp_path / "a.wav", torch.stack([LOW, -LOW], 1))
    task = speech_task(tmp_path / "m.jsonl", [dict(audio=name, text="a")])
    assert torch.equal(task.data.examples[0].entry.load(), LOW)
    assert "1 of 1 clips have channels that cancel" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "first", "last"),
    [
        (dict(start=0.5, end=1.25), 8_000, 20_000),
        (dict(start_time=0.5, duration=1), 8_000, 24_000),
        (dict(offset=0.5, end=1), 8_000, 16_000),
        (dict(start=1.5), 24_000, None),
        (dict(end="1"), 0, 16_000),
    ],
)
def test_start_and_end(tmp_path, fields, first, last):
    name = write_audio(tmp_path / "a.wav", LOW)
    assert torch.equal(heard(tmp_path, name, **fields), LOW[first:last])


@pytest.mark.parametrize(
    "fields",
    [
        dict(start=61.5, end=63.5),
        dict(begin_time=0.2, end_time=2.2),
        dict(offset=0, duration=2, start=7, end=9),
        dict(duration="2.0"),
    ],
)
def test_a_clip_that_is_cut_out_already(tmp_path, fields):
    assert torch.equal(heard(tmp_path, write_audio(tmp_path / "a.wav", LOW), **fields), LOW)


def test_a_duration_in_whole_seconds(tmp_path):
    name = write_audio(tmp_path / "a.wav", LOW[:24_000])
    assert len(heard(tmp_path, name, duration=2)) == 24_000
    with pytest.raises(UserError, match=r"lasts 1\.5 s, but the line says 3 s"):
        heard(tmp_path, name, duration=3)


@pytest.mark.parametrize(
    ("suffix", "codec", "container"),
    [
        ("ogg", "libopus", None),
        ("webm", "libopus", None),
        ("caf", "pcm_s16le", None),
        ("w64", "pcm_s16le", None),
        ("aac", "aac", "adts"),
    ],
)
def test_a_file_shorter_than_its_duration(tmp_path, capsys, suffix, codec, container):
    path = tmp_path / f"a.{suffix}"
    data = encode(path, codec, tones(3.2), 16_000, container)
    assert len(heard(tmp_path, path.name, duration=3.2)) == pytest.approx(51_200, abs=2_048)
    path.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(UserError, match=r"m\.jsonl:1: .* has been cut off"):
        heard(tmp_path, path.name, duration=3.2)
    rows = [dict(audio=path.name, text="a")]
    if suffix == "webm":  # which states its own length
        with pytest.raises(UserError, match="has been cut off"):
            speech_task(tmp_path / "m.jsonl", rows)
    else:
        speech_task(tmp_path / "m.jsonl", rows)
        assert "1 of 1 clips may have been cut off unseen" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "codec", "rates", "padding"),
    [
        ("mp3", "libmp3lame", (44_100, 48_000), 1_600),
        ("opus", "libopus", (48_000, 48_000), 0),
        ("flac", "flac", (16_000, 16_000), 0),
    ],
)
def test_joined_streams(tmp_path, suffix, codec, rates, padding):
    path = tmp_path / f"a.{suffix}"
    first = encode(path, codec, tones(2, rates[0], 100), rates[0])
    second = encode(path, codec, tones(2, rates[1], 250), rates[1])
    path.write_bytes(first + second)
    wave = heard(tmp_path, path.name)
    assert 0 <= len(wave) - 64_000 <= padding
    assert (wave[:32_000] - LOW).norm() < 0.2 * LOW.norm()
    windows = wave[32_000:].unfold(0, 32_000, 1)  # the encoder's padding comes between them
    best = max(windows, key=HIGH.dot)
    assert (best - HIGH).norm() < 0.3 * HIGH.norm()
    part = heard(tmp_path, path.name, offset=2.5, duration=1)
    assert (part - wave[40_000:56_000]).norm() < 0.01 * part.norm()


def test_damage_is_refused_before_training_where_a_clip_has_it(tmp_path):
    path = tmp_path / "a.flac"
    write_audio(path, torch.cat([LOW, HIGH, LOW]))
    data = path.read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + b"\x55" * 100 + data[middle + 100 :])
    parts = [dict(offset=0, duration=1), dict(offset=2, duration=2), dict(offset=5), {}]
    rows = [dict(audio=path.name, text="a") | part for part in parts]
    with pytest.raises(UserError, match=r"m\.jsonl:2: .* is damaged.* in all: lines 2, 4\)"):
        manifest.read_entries(write_lines(tmp_path / "m.jsonl", rows))
    assert (heard(tmp_path, path.name, offset=5) - LOW[16_000:]).abs().max() < 1e-4


@pytest.mark.parametrize("clicks", [1_501, 3_001, 7_001])
def test_the_uneven_clock_of_vorbis_is_no_damage(tmp_path, clicks):
    wave = LOW.clone()
    wave[::clicks] = 0.9  # which get short blocks
    assert len(heard(tmp_path, write_audio(tmp_path / "a.ogg", wave))) == len(wave)


def test_the_lines_of_doubtful_clips(tmp_path, capsys):
    spoilt = LOW.clone()
    spoilt[[5, 9]] = torch.tensor([math.nan, math.inf])
    write_audio(tmp_path / "a.wav", LOW)
    write_audio(tmp_path / "nan.wav", spoilt)
    rows = ["audio,text,duration,speaker,age", "a.wav,a,1,x,", "a.wav,,2,y,", "nan.wav,b,2,z,"]
    task = speech_task(tmp_path / "m.csv", rows)
    said = capsys.readouterr().err.splitlines()
    for start, line in [("outlast", 2), ("have an empty transcript", 3), ("have samples that", 4)]:
        (notice,) = (text for text in said if f"m.csv: 1 of 3 clips {start}" in text)
        assert notice.endswith(f"(line {line})")
    assert said[-1].endswith('these fields are not used: "speaker"')
    assert torch.equal(task.data.examples[2].entry.load(), spoilt.nan_to_num(0, 0))


@pytest.mark.parametrize(("name", "delimiter"), [("m.tsv", "\t"), ("m.csv", ",")])
def test_stray_quotation_marks(tmp_path, name, delimiter):
    write_audio(tmp_path / "a.wav", LOW)
    rows = [("audio", "text"), ("a.wav", '"one'), ("a.wav", "two"), ("a.wav", 'three"')]
    with pytest.raises(UserError, match=f"{name}:2: a quotation mark joins"):
        manifest.read_entries(write_lines(tmp_path / name, map(delimiter.join, rows)))


@pytest.mark.parametrize("header", ["path\tsentence", "Path\tSentence "])
def test_common_voice_saved_by_a_spreadsheet(tmp_path, header):
    write_audio(tmp_path / "a.wav", LOW)
    rows = [header, 'a.wav\t"say ""a"" now"', 'a.wav\t"open', 'a.wav\t"b"']
    entries = manifest.read_entries(write_lines(tmp_path / "m.txt", rows))
    assert [entry.transcript.text for entry in entries] == ['say "a" now', '"open', '"b"']


@pytest.mark.parametrize("ops", ["fastctc", "torch"])
def test_a_weight_counts_as_copies_of_its_clip(inputs, tmp_path, ops):
    first = dict(audio=str(inputs / "0.wav"), text="a cat")
    second = dict(audio=str(inputs / "1.wav"), text="a")
    assert attempt(tmp_path / "start", *flags(inputs, "speech"), "--steps", 0) == 0
    run = [*EXACT, "--init", tmp_path / "start/model/model.pt", "--steps", 1, "--ops", ops]
    weighted = [first | dict(weight=2), second, *[second | dict(weight=0)] * 2]
    results = []
    for rows in (weighted, [first, first, second]):
        arguments = flags(inputs, "speech", write_lines(tmp_path / "m.jsonl", rows))
        (line,) = train(tmp_path / str(len(rows)), *arguments, *run, "--batch-size", len(rows))
        results.append((line["loss"], line["grad_norm"]))
    assert results[0] == pytest.approx(results[1], rel=1e-4)


def test_tokens_as_an_editor_saves_them(tmp_path):
    from fastctc.train.speech.vocabulary import Vocabulary

    path = tmp_path / "tokens.txt"
    path.write_bytes("<blank> \r\n<unk>\t\r\n<space>\r\né \r\n\r\n \r\n".encode("utf-16"))
    assert Vocabulary(None, path, []).tokens == ["<blank>", "<unk>", "<space>", "é"]
    path.write_text("<blank>\n<unk>\n\n<space>\n")
    with pytest.raises(UserError, match=r"tokens\.txt:3: an empty line"):
        Vocabulary(None, path, [])
