"""wav2vec2's logits on real clips: a confident model, where losses and gradients are small."""

import copy
import json

import pytest
import torch

import fastctc
from devtools.cases.ctc import by_hand, expected, is_interpreted, relative_error, run, torch_ctc
from devtools.cases.heads import NAMES, expected_head, run_head, unfused
from devtools.cases.tokens import assert_all_close, assert_as_accurate

pytestmark = pytest.mark.release

MODEL = "facebook/wav2vec2-base-960h"


@pytest.fixture(scope="module")
def speech(data_folder):
    """The output layer, and each clip's last hidden states and target, shortest first."""
    import soundfile
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
    clips = []
    for line in (data_folder / "speech" / "manifest.jsonl").read_text().splitlines():
        clip = json.loads(line)
        audio, rate = soundfile.read(data_folder / "speech" / clip["audio"], dtype="float32")
        values = processor(audio, sampling_rate=rate, return_tensors="pt").input_values
        with torch.no_grad():
            hidden = model.wav2vec2(values).last_hidden_state[0]
        # The model ends on a word boundary that the tokenizer leaves out.
        target = [*processor.tokenizer(clip["text"]).input_ids]
        clips.append((hidden, [*target, processor.tokenizer.word_delimiter_token_id]))
    return model.lm_head, sorted(clips, key=lambda clip: len(clip[0]))


def batch_of(clips):
    hidden = torch.nn.utils.rnn.pad_sequence([states for states, _ in clips])
    return by_hand(hidden, [target for _, target in clips], [len(states) for states, _ in clips])


# All clips take minutes under Triton's interpreter, so it always runs on the shortest too.
CLIPS = [pytest.param(None, marks=pytest.mark.long, id="all"), pytest.param(2, id="shortest")]


@pytest.mark.parametrize("count", CLIPS)
@pytest.mark.parametrize("from_logits", [False, True])
def test_loss_and_gradient(device, speech, from_logits, count):
    head, clips = speech
    case = batch_of(clips[:count])
    case = case.with_x(head(case.x).detach())
    case = case if from_logits else case.normalised()
    options = dict(reduction="none", from_logits=from_logits)
    (loss, grad), (true_loss, true_grad) = run(case, device, **options), expected(case, **options)
    assert (true_loss / case.target_lengths).median() < 0.05  # the targets are the right ones
    torch.testing.assert_close(loss.double(), true_loss, rtol=1e-6, atol=5e-6)
    error = relative_error(grad, true_grad)
    torchs = relative_error(run(case, op=torch_ctc, **options)[1], true_grad)
    print(f"gradient error {error:.1e}; torch in float32 {torchs:.1e}")
    assert error < min(1e-5, 1.5 * torchs)
    assert (grad - true_grad).abs().max() < 1e-6


def test_training_the_head_follows_torchs_curve(device, speech):
    head, clips = speech
    case = batch_of(clips[:1] if is_interpreted() else clips)

    def curve(op, device, dtype):
        layer = copy.deepcopy(head).to(device, dtype)
        optimiser = torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.9)
        hidden, *rest = case.to(device)
        losses = []
        for _ in range(6):
            optimiser.zero_grad()
            loss = op(layer(hidden.to(dtype)), *rest, from_logits=True)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        return losses

    wanted = curve(torch_ctc, "cpu", torch.float64)
    print(wanted)
    assert wanted[-1] < 0.95 * wanted[0]
    assert curve(fastctc.ctc_loss, device, torch.float32) == pytest.approx(wanted, rel=1e-4)


def head_of(speech, count, dtype):
    """The head with its inputs in `dtype`, and a conditioning layer."""
    head, clips = speech
    hidden, *labels = batch_of(clips[:count])
    tensors = (hidden.transpose(0, 1), head.weight, head.bias, torch.randn(16, 32), torch.randn(16))
    return [tensor.detach().to(dtype) for tensor in tensors], dict(zip(NAMES, labels, strict=True))


@pytest.mark.parametrize("count", [CLIPS[0], pytest.param(1, id="shortest")])
def test_the_fused_head(device, speech, chunk_rows, count):
    chunk_rows(64 if count else 500)
    head, labels = head_of(speech, count, torch.float32)
    actual = run_head(head[:3], device, reduction="none", **labels)
    wanted = expected_head(head[:3], reduction="none", **labels)
    theirs = run_head(head[:3], op=unfused, reduction="none", **labels)
    assert actual[0].min() > 0
    torch.testing.assert_close(actual[0].double(), wanted[0], rtol=2e-5, atol=5e-6)
    if count is None:
        assert_as_accurate(actual, theirs, wanted)
    # One confident clip's gradient is so small that the rounding of probabilities near 1 shows.
    assert_all_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("conditioned", [False, True])
def test_the_fused_head_in_bfloat16(speech, half_products, chunk_rows, conditioned):
    chunk_rows(500)
    head, labels = head_of(speech, None, torch.bfloat16)
    head, labels["reduction"] = head if conditioned else head[:3], "none"
    if conditioned:
        labels["upstream"] = (None, 0.01 * torch.randn(*head[0].shape[:2], 16).bfloat16())
    actual, theirs = run_head(head, **labels), run_head(head, op=unfused, **labels)
    assert actual[0].min() > 0
    assert_as_accurate(actual, theirs, expected_head(head, **labels))
    if not conditioned:
        labels["reduction"] = "mean"
        actual, theirs = run_head(head, **labels), run_head(head, op=unfused, **labels)
        assert_as_accurate(actual, theirs, expected_head(head, **labels))
