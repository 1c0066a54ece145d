"""Audio files as encoders write them are read whole, and damaged ones are refused."""

from types import SimpleNamespace as Pipe

import pytest
import torch

from train_cases import tones, write_audio, write_lines

av = pytest.importorskip("av")
soundfile = pytest.importorskip("soundfile")
pytest.importorskip("soxr")

from fastctc.train.errors import UserError  # noqa: E402
from fastctc.train.speech import audio  # noqa: E402
from fastctc.train.speech.manifest import read_entries  # noqa: E402

WAVE = tones(4, pitch=100).float()


def read(path):
    (entry,) = read_entries(
        write_lines(path.with_name("one.jsonl"), [dict(audio=path.name, text="a")])
    )
    return entry.load()


def error(actual, wanted):
    assert actual.shape == wanted.shape
    return (actual - wanted).norm() / wanted.norm()


def write_to_a_pipe(path, codec, wave, **options):
    """The encoder cannot go back to put the length in the header."""
    with path.open("wb") as file, av.open(Pipe(write=file.write), "w", path.suffix[1:]) as out:
        stream = out.add_stream(codec, 16_000, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave[None].numpy(), "flt", "mono")
        frame.rate, frame.pts = 16_000, 0
        out.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize("noise_first", [False, True])
def test_a_variable_rate_mp3_without_a_xing_header(tmp_path, noise_first):
    """Its first frames' rate misleads about its length, one way or the other."""
    noise = 0.2 * torch.randn(48_000, generator=torch.Generator().manual_seed(0))
    silence = torch.zeros(96_000)
    wave = torch.cat([noise, silence, WAVE] if noise_first else [silence, noise, WAVE])
    path = write_to_a_pipe(tmp_path / "a.mp3", "libmp3lame", wave, flags="+qscale")
    assert b"Xing" not in path.read_bytes()
    with av.open(path) as file:
        assert abs(file.duration / 1e6 - 13) > 1
    heard = read(path)[1105:]  # the encoder's delay, which only that header would state
    assert 0 <= len(heard) - len(wave) < 1152
    assert error(heard[144_000 : len(wave)], WAVE) < 0.1


@pytest.mark.parametrize(("suffix", "codec"), [("flac", "flac"), ("wav", "pcm_s16le")])
def test_a_lossless_file_written_to_a_pipe(tmp_path, suffix, codec):
    assert error(read(write_to_a_pipe(tmp_path / f"a.{suffix}", codec, WAVE)), WAVE) < 1e-3


def test_an_mp3_with_a_cover_picture_a_title_in_latin_1_and_a_tail(tmp_path):
    path = tmp_path / "a.mp3"
    write_audio(path, WAVE)
    wanted, picture = read(path), b"\0image/jpeg\0\x03\0\xff\xd8\xff\xe0" + bytes(range(250)) * 200
    frame = b"APIC" + len(picture).to_bytes(4, "big") + b"\0\0" + picture
    size = bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0))
    tail = b"APETAGEX" * 20 + b"TAGcaf\xe9".ljust(128, b"\0")
    path.write_bytes(b"ID3\x03\0\0" + size + frame + path.read_bytes() + tail)
    assert error(wanted, WAVE) < 0.1
    assert torch.equal(read(path)[: len(WAVE)], wanted)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize("endian", ["LITTLE", "BIG"])
def test_a_wav_file_in_either_byte_order(tmp_path, subtype, endian, monkeypatch):
    soundfile.write(tmp_path / "take:1.wav", WAVE.numpy(), 16_000, subtype, endian)
    wanted = torch.from_numpy(soundfile.read(tmp_path / "take:1.wav", dtype="float32")[0])
    monkeypatch.chdir(tmp_path)
    assert torch.equal(read((tmp_path / "take:1.wav").relative_to(tmp_path)), wanted)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac", "mp3"])
def test_a_file_that_was_cut_off(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    write_audio(path, WAVE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match="has been cut off"):
        audio.survey(path)


@pytest.mark.parametrize(("suffix", "size"), [("flac", 1), ("flac", 3000), ("mp3", 3000)])
def test_damage_in_the_middle(tmp_path, suffix, size):
    path = tmp_path / f"a.{suffix}"
    write_audio(path, WAVE)
    data, middle = path.read_bytes(), path.stat().st_size // 3
    path.write_bytes(data[:middle] + b"\x55" * size + data[middle + size :])
    with pytest.raises(UserError, match=r"one\.jsonl:1: .* is damaged"):
        read(path)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_segments(tmp_path, suffix, rate):
    name = write_audio(tmp_path / f"a.{suffix}", tones(4, rate, pitch=100), rate)
    rows = [dict(offset=1.0, duration=0.9), dict(offset=2.5), dict(offset=0, duration=2)]
    rows += [dict(offset=3, duration=1.04), dict(duration=2, offset=None)]
    manifest = write_lines(tmp_path / "m.jsonl", [dict(audio=name, text="a") | r for r in rows])
    parts = [(16_000, 30_400), (40_000, None), (0, 32_000), (48_000, None), (0, None)]
    whole = read(tmp_path / name)
    for entry, part in zip(read_entries(manifest), parts, strict=True):
        assert error(entry.load(), whole[slice(*part)]) < (1e-5 if rate == 16_000 else 5e-3)
    faults = entry.record.notes.faults
    assert [faults[fault] for fault in faults if "outlast" in fault] == [{5}]
