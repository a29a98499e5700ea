"""`accelerate` and `tilewright generate` on the GPU."""

import copy
import pickle

import pytest
import torch

import dequantized_models
import mxfp4_models
import tilewright
import tiny_models
from tilewright.integrations.transformers import generation, loading
from tiny_models import FAMILIES, RELATIVES, padded, tokens

pytestmark = pytest.mark.usefixtures("gpu")
MIXTURES = [family for family in FAMILIES | RELATIVES if tiny_models.every_route(family)]
each_dense = pytest.mark.parametrize("family", [name for name in FAMILIES if name not in MIXTURES])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(1) or replay(g))
    return seen


def pair(family, *args, **options):
    stock, other = (tiny_models.model(family, *args, **options).cuda() for _ in range(2))
    return stock, tilewright.accelerate(other)


def batch(lengths, side="left"):
    inputs = padded(tokens(len(lengths), max(lengths)), lengths, side)
    return {name: tensor.cuda() for name, tensor in inputs.items()}


@each_dense
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batches(family, side):
    stock, ours = pair(family)
    inputs = batch([70, 33, 1], side)
    real = inputs["attention_mask"].bool()
    got, expected = (model(**inputs).logits[real] for model in (ours, stock))
    torch.testing.assert_close(got, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES | RELATIVES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_error_is_within_stocks(family, dtype):
    ids = tokens(12, 100).cuda()
    changes = tiny_models.every_route(family)
    exact = tiny_models.model(family, **changes).cuda()(ids).logits
    models = pair(family, dtype, **changes)
    stock, ours = ((model(ids).logits - exact).square().mean() for model in models)
    assert ours.sqrt() <= 1.25 * stock.sqrt()


@each_dense
def test_decoding_is_replayed_and_gives_stocks_tokens(family, replays):
    stock, ours = pair(family)
    options = batch([20, 7]) | {"min_new_tokens": 40, "max_new_tokens": 40}
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert len(replays) == 38


@pytest.mark.parametrize("family", MIXTURES)
def test_replayed_steps_choose_their_own_experts(family, replays):
    ours = tilewright.accelerate(tiny_models.model(family, torch.float16).cuda())
    options = batch([9, 4] * 8) | {"min_new_tokens": 12, "max_new_tokens": 12}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    replayed, launched = (ours.generate(**options, output_hidden_states=on) for on in (False, True))
    assert len(replays) == 10
    assert torch.equal(logits := torch.stack(replayed.logits, 1), torch.stack(launched.logits, 1))
    # Rounding may reroute a token, and so spoil the rest of its row.
    exact = tiny_models.model(family)(replayed.sequences[::2, :-1].cpu()).logits[:, 8:]
    assert (logits[::2].cpu() - exact).square().mean((1, 2)).sqrt().quantile(0.7) < 0.005


def errors_in_prefill_and_steps(ours, reference):
    ids = tokens(2, 50)
    first = ours(ids[:, :40].cuda())
    steps = [ours(ids[:, i : i + 1].cuda(), past_key_values=first[1]) for i in range(40, 50)]
    errors = torch.cat([each.logits for each in (first, *steps)], 1).cpu() - reference(ids).logits
    return errors.split(40, 1)


each_16_bit = pytest.mark.parametrize(
    ("dtype", "most"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)]
)


@pytest.mark.parametrize("kind", dequantized_models.KINDS)
@pytest.mark.parametrize("tied", [False, True])
@each_16_bit
def test_quantised_weights_in_prefill_and_replayed_steps(kind, tied, dtype, most, replays):
    changes = {"attention_bias": True, "tie_word_embeddings": tied}
    ours = tilewright.accelerate(tiny_models.model("llama", dtype, **changes).cuda(), kind)
    reference = dequantized_models.model("llama", kind, dtype, **changes)
    for errors in errors_in_prefill_and_steps(ours, reference):
        assert errors.square().mean().sqrt() < most
    assert len(replays) == 9


@pytest.mark.parametrize("kind", dequantized_models.KINDS)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen2_moe"])
@each_16_bit
def test_quantised_experts_in_prefill_and_replayed_steps(kind, family, dtype, most, replays):
    changes = tiny_models.every_route(family)
    ours = tilewright.accelerate(tiny_models.model(family, dtype, **changes).cuda(), kind)
    reference = dequantized_models.model(family, kind, dtype, **changes)
    for errors in errors_in_prefill_and_steps(ours, reference):
        assert errors.square().mean().sqrt() < most
    assert len(replays) == 9


@each_16_bit
def test_mxfp4_experts_in_prefill_and_replayed_steps(tmp_path, dtype, most, replays):
    reference = mxfp4_models.save(tmp_path, **tiny_models.every_route("gpt_oss"))
    ours = tilewright.from_pretrained(tmp_path, dtype=dtype, device="cuda")
    for errors in errors_in_prefill_and_steps(ours, reference):
        assert errors.square().mean().sqrt() < most
    assert len(replays) == 9


def test_a_cache_that_outgrows_its_graph():
    stock, ours = pair("llama", max_position_embeddings=512)
    ids = tokens(1, 330).cuda()
    cache = ours(ids[:, :3]).past_key_values
    steps = [ours(ids[:, i : i + 1], past_key_values=cache).logits for i in range(3, 330)]
    torch.testing.assert_close(torch.cat(steps, 1), stock(ids).logits[:, 3:], atol=5e-4, rtol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_of_a_cache_goes_its_own_way(clone):
    stock, ours = pair("llama")
    ids = tokens(2, 12).cuda()
    ids[1, :8] = ids[0, :8]
    cache = ours(ids[:1, :4]).past_key_values
    for i in range(4, 8):
        ours(ids[:1, i : i + 1], past_key_values=cache)
    caches, expected = (cache, clone(cache)), stock(ids).logits
    for i in range(8, 12):
        for row, own in enumerate(caches):
            logits = ours(ids[row : row + 1, i : i + 1], past_key_values=own).logits
            torch.testing.assert_close(logits[0, 0], expected[row, i], atol=3e-4, rtol=0)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_other_ways_to_generate(options):
    stock, ours = pair("qwen3")
    options = batch([9]) | options | {"max_new_tokens": 12}
    assert torch.equal(ours.generate(**options), stock.generate(**options))


def test_the_command_lines_loop_gives_the_cpus_tokens(tmp_path):
    folder = str(tiny_models.save(tmp_path, "llama"))
    sampling = generation.Sampling(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.2)
    on_cpu, on_gpu = (
        list(generation.stream(loading.load(folder, device=device)[0], [5, 6, 7], 30, sampling))
        for device in ("cpu", "cuda")
    )
    assert on_gpu == on_cpu


def test_what_cannot_work_is_refused():
    _, ours = pair("llama")
    assert ours.cuda() is ours
    with pytest.raises(RuntimeError, match="cannot change dtype or device"):
        ours.cpu()
    with pytest.raises(ValueError, match="token ids must be below 260, got 260"):
        ours(torch.tensor([[260]]).cuda())
    with pytest.raises(ValueError, match="need a bfloat16 or float16 model, got float32"):
        tilewright.accelerate(tiny_models.model("llama").cuda(), "int8")
    with pytest.raises(ValueError, match="experts on a GPU need a bfloat16 or float16 model"):
        tilewright.accelerate(tiny_models.model("mixtral").cuda())
    split = tiny_models.model("llama").cuda()
    split.model.layers[1].cpu()
    with pytest.raises(ValueError, match="all weights on the CPU or one GPU"):
        tilewright.accelerate(split)
