"""examples/: two steps of each on a tiny model, and in the release tier each as it is."""

import json
import re
import runpy
import socket
import string
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from devtools.cases.models import ran, small_wav2vec2
from devtools.cases.transducer_models import transducer
from subprocesses import environment
from train_cases import (
    WORDS,
    flags,
    read_log,
    save_language_model,
    shortest_clips,
    tones,
    train,
    word_tokenizer,
    write_audio,
    write_lines,
)

transformers = pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")
pytest.importorskip("librosa")
EXAMPLES = Path(__file__).parents[2] / "examples"
whole = pytest.mark.release


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs an example in `tmp_path`, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def example(name, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return example


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", output)]


def before_and_after(output):
    return [float(re.search(rf"{when}: ([\d.]+)", output)[1]) for when in ("before", "after")]


@pytest.fixture
def manifest(tmp_path):
    """One clip is in stereo at 22 kHz."""
    write_audio(tmp_path / "0.wav", tones(1.0))
    write_audio(tmp_path / "1.wav", tones(1.3, 22_050)[:, None].repeat(1, 2), 22_050)
    rows = [dict(audio="0.wav", text=WORDS[0]), "", dict(audio="1.wav", text=" ".join(WORDS[1:3]))]
    return write_lines(tmp_path / "clips.jsonl", rows)


@pytest.fixture
def tiny_ctc(tmp_path):
    folder = tmp_path / "wav2vec2"
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    config = small_wav2vec2()[0].config
    config.vocab_size = len(tokens)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    return folder


def test_finetune_ctc(run, manifest, tiny_ctc, calls):
    output = run("finetune_ctc", manifest, "--model", tiny_ctc, "--steps", 2)
    assert len(losses(output)) == ran(calls).count("ctc_forward") == 2
    assert min(before_and_after(output)) >= 100
    assert Path("runs/ctc/model.safetensors").exists()


@whole
def test_finetune_ctc_whole(run, data_folder):
    output = run("finetune_ctc", data_folder / "speech/manifest.jsonl")
    before, after = before_and_after(output)
    assert 0 < before < 10
    assert after < before + 1


def test_finetune_transducer(run, manifest, tmp_path, calls):
    folder = tmp_path / "parakeet"
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens(dict(pad_token="<blank>"))
    model = transducer("tdt", len(tokenizer))
    model.generation_config.update(decoder_start_token_id=len(tokenizer) - 1, max_length=20)
    model.save_pretrained(folder)
    extractor = transformers.ParakeetFeatureExtractor(feature_size=16)
    transformers.ParakeetProcessor(extractor, tokenizer).save_pretrained(folder)
    output = run("finetune_transducer", manifest, "--model", folder, "--steps", 2)
    assert len(losses(output)) == 2
    assert "transducer_lattice" in ran(calls)


@whole
def test_finetune_transducer_whole(run, data_folder):
    output = run("finetune_transducer", data_folder / "speech/manifest.jsonl")
    assert "before: Printing, in the only sense" in output
    assert "after: printing in the only sense" in output


@pytest.fixture
def tiny_lm(tmp_path):
    return save_language_model(tmp_path / "lm", num_hidden_layers=3, max_position_embeddings=64)


def test_weighted_sft(run, tiny_lm, calls):
    pytest.importorskip("trl", minversion="1.20")
    before, after = before_and_after(run("weighted_sft", "--model", tiny_lm, "--steps", 2))
    assert after < before
    assert "token_chunk" in ran(calls)


@whole
def test_weighted_sft_whole(run):
    pytest.importorskip("trl", minversion="1.20")
    before, after = before_and_after(run("weighted_sft"))
    assert after < before / 3


def test_distil(run, tiny_lm, calls):
    before, after = before_and_after(run("distil", "--model", tiny_lm, "--steps", 2))
    assert after < before
    assert ran(calls).count("divergence_gradient") == 2


@whole
def test_distil_whole(run):
    before, after = before_and_after(run("distil"))
    assert after < before / 2


def torchrun(processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    command = [*launcher, EXAMPLES / "parallel_loop.py", *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return losses(done.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="needs gloo on Linux's loopback interface")
def test_parallel_loop():
    first, second = torchrun(2, "--steps", 2)
    assert first == pytest.approx(torch.tensor(256.0).log().item(), abs=0.05)
    assert second < first


@whole
@pytest.mark.skipif(sys.platform != "linux", reason="needs gloo on Linux's loopback interface")
def test_parallel_loop_whole():
    alone = torchrun(1)
    assert alone[-1] < alone[0] / 2
    assert torchrun(4, "--tensor-parallel", 2) == pytest.approx(alone, abs=1e-4)


def read_words(path):
    rows = [line.split("\t") for line in path.read_text("utf-8").splitlines()[1:]]
    return [(float(start), float(end), float(score), text) for start, end, score, text in rows]


def test_subtitles(run, tiny_ctc, tmp_path):
    write_audio(tmp_path / "talk.wav", tones(16.0))  # two windows
    text = '\N{EM DASH} "Café wood-cutters," in 1455 \N{EM DASH}\r\n\r\ndidn\'t stop. Then? ...'
    (tmp_path / "talk.txt").write_text(text, "utf-8-sig")
    run("subtitles", "talk.wav", "talk.txt", "--model", tiny_ctc)
    words = read_words(tmp_path / "subtitles.tsv")
    assert " ".join(word for *_, word in words) == " ".join(text.split())
    times = [time for start, end, *_ in words for time in (start, end)]
    assert (times, times[-1] <= 16) == (sorted(times), True)
    srt = (tmp_path / "subtitles.srt").read_text("utf-8")
    clock = r"\d\d:\d\d:\d\d,\d{3}"
    assert re.fullmatch(rf"(\d+\n{clock} --> {clock}\n(.{{1,42}}\n){{1,2}}\n)+", srt)
    assert srt.count("?]") == len(words)  # an untrained model is sure of nothing


@whole
def test_subtitles_whole(run, data_folder, tmp_path):
    """The first clip comes again at the end, and one word of the transcript is wrong."""
    folder = data_folder / "speech"
    rows = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]
    rows.append(rows[0])
    clips = [torch.from_numpy(soundfile.read(folder / row["audio"])[0]) for row in rows]
    write_audio(tmp_path / "talk.flac", torch.cat(clips))
    text = " ".join(row["text"].capitalize() + "." for row in rows)
    (tmp_path / "talk.txt").write_text(text.replace("comparatively", "unbelievably", 1))
    run("subtitles", "talk.flac", "talk.txt")

    words = read_words(tmp_path / "subtitles.tsv")
    count = len(rows[0]["text"].split())
    offset = sum(map(len, clips[:-1])) / 16_000
    pairs = zip(words[:count], words[-count:], strict=True)
    drifts = torch.tensor([again[0] - first[0] - offset for first, again in pairs])
    assert drifts.median().abs() <= 0.02
    marked = re.findall(r"\[(\S+)\?\]", (tmp_path / "subtitles.srt").read_text())
    assert "unbelievably" in marked
    assert len(marked) < 0.03 * len(words)


def error_rate(output, manifest):
    from rapidfuzz.distance import Levenshtein

    texts = [json.loads(line)["text"] for line in manifest.read_text().splitlines() if line]
    heard = [line.split("\t")[1] for line in output.splitlines()]
    pairs = zip(heard, texts, strict=True)
    return sum(Levenshtein.distance(*pair) for pair in pairs) / sum(map(len, texts))


def test_transcribe(run, manifest, tmp_path):
    train(tmp_path / "run", *flags(None, "speech", manifest), "--steps", 2, "--eval", manifest)
    output = run("transcribe", "run/model", "0.wav", "1.wav")
    wanted = read_log(tmp_path / "run", "eval")[-1]["cer"]
    assert error_rate(output, manifest) == pytest.approx(wanted)
    with pytest.raises(FileNotFoundError, match=r"has no model\.pt"):
        run("transcribe", "run", "0.wav")
    with pytest.raises(ValueError, match="not trained with the tag '<deu>'"):
        run("transcribe", "run/model", "0.wav", "--language", "<deu>")


@whole
def test_transcribe_whole(run, data_folder, tmp_path):
    manifest = shortest_clips(data_folder, tmp_path / "clips.jsonl", 4)
    settings = ["--steps", 120, "--batch-size", 4, "--dropout", 0, "--no-augment"]
    train(tmp_path / "run", "speech", "--manifest", manifest, *settings)
    paths = [json.loads(line)["audio"] for line in manifest.read_text().splitlines()]
    assert error_rate(run("transcribe", "run/model", *paths), manifest) < 0.05


def test_every_example_is_tested_and_listed():
    names = {path.stem for path in EXAMPLES.glob("*.py")} - {"clips"}
    assert {f"test_{name}{suffix}" for name in names for suffix in ("", "_whole")} <= set(globals())
    assert names <= set(re.findall(r"(\w+)\.py", (EXAMPLES / "README.md").read_text()))
