"""Each way of decoding gives eager's tokens, through the library's own `generate`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import peft
import pytest
import torch
import transformers

import stillrun
from accelerated import pair_of
from generators import CONFIGS, TOKENS, make, prompt
from hub import SMOLLM, available
from narrow import error
from stillrun._compat.sampling import TopP


@pytest.fixture(scope="module", params=CONFIGS)
def pair(request):
    torch.manual_seed(0)
    model = make(request.param)
    return stillrun.accelerate(copy.deepcopy(model), strict=True), model


def assert_same(pair, tokens, **options):
    results = []
    for model in pair:
        torch.manual_seed(1)
        results.append(
            model.generate(
                tokens,
                **{"max_new_tokens": 14, "output_logits": True, "return_dict_in_generate": True}
                | copy.deepcopy(options),
            )
        )
    assert torch.equal(results[0].sequences, results[1].sequences)
    torch.testing.assert_close(results[0].logits, results[1].logits, atol=1e-3, rtol=1e-3)
    return results


class After(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return torch.full([len(input_ids)], input_ids.shape[1] >= 11)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 0, "top_p": 0.8, "temperature": 1.5},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 4},
        {"stopping_criteria": [After()]},
    ],
    ids=lambda options: next(iter(options), "greedy"),
)
def test_ways_of_decoding(pair, options):
    for length in (9, 4):
        assert_same(pair, prompt(1, length, tokens=4), **options)
    assert not any(graph.explain().fallback_ops for graph in stillrun.status(pair[0]).graphs)


def test_a_batch_padded_on_the_left(pair):
    mask = (torch.arange(8) >= torch.tensor([[0], [5], [2]])).long()
    assert_same(pair, prompt(3, 8) * mask, attention_mask=mask)


def test_a_streamer_gets_each_token(pair):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            pass

    assert pair[0].generate(prompt(1, 5), max_new_tokens=6, streamer=(streamer := Streamer()))[0].tolist() == streamer


def test_one_plan_serves_every_position_until_the_cache_doubles(pair):
    def counts():
        graphs = stillrun.status(pair[0]).graphs
        return len(graphs), sum(graph.model.stats().plan_misses for graph in graphs)

    assert_same(pair, prompt(1, 12), max_new_tokens=3)
    before = counts()
    assert_same(pair, prompt(1, 12), max_new_tokens=200)
    assert counts() == before
    assert_same(pair, prompt(1, 12), max_new_tokens=300)
    assert counts() == (before[0], before[1] + 1)


def test_the_next_turn_continues_from_the_returned_cache(pair):
    if pair[1].config.is_encoder_decoder:
        pytest.skip("it has no turns")
    ours, theirs = assert_same(pair, prompt(1, 10))
    for mine, other in zip(ours.cache.layers, theirs.cache.layers, strict=True):
        torch.testing.assert_close((mine.keys, mine.values), (other.keys, other.values), atol=1e-4, rtol=1e-4)
    tokens = torch.cat([ours.sequences, prompt(1, 5)], 1)
    expected = pair[1].generate(tokens, max_new_tokens=8)
    held = ours.cache.layers[0].keys
    before = held.clone()
    copies = [copy.deepcopy(ours.cache), pickle.loads(pickle.dumps(ours.cache)), theirs.cache]
    for model, cache in zip([pair[1], *[pair[0]] * 3], [*copies, ours.cache], strict=True):
        assert torch.equal(model.generate(tokens, cache=cache, max_new_tokens=8), expected)
    assert torch.equal(held, before)


def test_cropping_leaves_the_keys_that_a_caller_holds():
    fast = stillrun.accelerate(make("gpt2"), strict=True)
    cache = fast.generate(prompt(1, 10), max_new_tokens=2, return_dict_in_generate=True).cache
    held = cache.layers[0].keys
    before = held.clone()
    cache.crop(-6)
    fast.generate(prompt(1, 9), cache=cache, max_new_tokens=4)
    assert torch.equal(held, before)


def test_threads_generate_at_once_from_the_first_call():
    model, prompts = make("llama"), [prompt(1 + i % 2, 3 + i) for i in range(8)]
    expected = [model.generate(tokens, max_new_tokens=30) for tokens in prompts]
    stillrun.accelerate(model, strict=True)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(lambda x: model.generate(x, max_new_tokens=30), prompts)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_cache_is_read_where_it_lies(dtype):
    model, tokens = make("llama").to(dtype), prompt(2, 150)
    exact = copy.deepcopy(model).float()(tokens).logits.detach()
    fast = stillrun.accelerate(copy.deepcopy(model), strict=True)

    @torch.no_grad()
    def logits(one):
        cache = transformers.DynamicCache()
        return torch.cat([one(part, cache=cache).logits for part in tokens.split([131, 1, 3, 14, 1], 1)], 1)

    assert error(logits(fast), exact) <= error(logits(model), exact)
    for graph in stillrun.status(fast).graphs:
        keys = [step.inputs[1] for step in graph.explain().steps if step.kernel == "attention"]
        assert keys == [f"{str(dtype).removeprefix('torch.')}[2, 2, 272, 12]"] * 2


def test_a_model_that_needs_the_true_length_of_its_keys_gets_it():
    """Its window is longer than the least capacity, so no short call shows the fault."""
    options = {"hidden_size": 32, "num_layers": 1, "num_heads": 4, "attention_types": [[["local"], 1]]}
    config = transformers.GPTNeoConfig(**TOKENS, **options, window_size=300, initializer_range=0.2)
    pair = pair_of(transformers.GPTNeoForCausalLM(config).eval())
    for length in (9, 520):
        assert_same(pair, prompt(1, length), max_new_tokens=5)


@pytest.mark.parametrize("keep_eager", [False, True])
def test_attentions_are_as_wide_as_eagers(keep_eager):
    (model := make("llama")).set_attn_implementation("eager")
    pair = pair_of(model, keep_eager=keep_eager)
    assert_same(pair, prompt(1, 7))
    ours, theirs = assert_same(pair, prompt(2, 7), output_attentions=True, output_hidden_states=True)
    torch.testing.assert_close(
        (ours.attentions, ours.hidden_states), (theirs.attentions, theirs.hidden_states), atol=1e-4, rtol=1e-3
    )


def test_a_window_that_only_the_cache_enforces():
    pair = pair_of(make("llama", sliding_window=20))
    for length in (4, 50):
        assert_same(pair, prompt(1, length), max_new_tokens=30)


def test_stop_strings():
    tokenizer = transformers.AutoTokenizer.from_pretrained(available(SMOLLM))
    pair = pair_of(make("llama", vocab_size=len(tokenizer)), keep_eager=False)
    tokens = tokenizer("Hello", return_tensors="pt").input_ids
    stop = tokenizer.decode(pair[1].generate(tokens, max_new_tokens=4)[0, -1])
    ours, _ = assert_same(pair, tokens, stop_strings=[stop], tokenizer=tokenizer)
    assert ours.sequences.shape[1] <= 5


def test_generate_of_a_model_with_adapters():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj"], init_lora_weights=False)
    pair, tokens = pair_of(peft.get_peft_model(make("llama"), config).eval()), prompt(1, 7)
    with_adapter = assert_same(pair, tokens)
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert not torch.equal(assert_same(pair, tokens)[0].logits[0], with_adapter[0].logits[0])
    assert len(stillrun.status(pair[0]).graphs) == 4


def test_generation_follows_a_new_dtype():
    pair, tokens = pair_of(make("llama")), prompt(1, 7)
    assert_same(pair, tokens)
    for _ in range(2):
        assert_same([model.double() for model in pair], tokens)


def test_the_cache_pickles_as_small_as_eagers():
    ours, theirs = (pickle.dumps(result.cache) for result in assert_same(pair_of(make("llama")), prompt(1, 5)))
    assert len(ours) < 1.2 * len(theirs)


def test_top_p_leaves_a_tie_at_the_cut_to_the_library():
    scores = (torch.arange(99) % 3).float()[None]
    assert torch.equal(TopP(0.3)(None, scores), transformers.TopPLogitsWarper(0.3)(None, scores))


def test_another_kind_of_cache_runs_in_eager():
    model, tokens = make("llama"), prompt(1, 5)
    expected = model.generate(tokens, max_new_tokens=5)
    with pytest.warns(UserWarning, match="its cache is a StaticCache"):
        assert torch.equal(
            stillrun.accelerate(model).generate(tokens, max_new_tokens=5, cache_implementation="static"), expected
        )


def test_shared_heads_are_not_copied_and_save_pretrained_works(tmp_path):
    fast = stillrun.accelerate(make("llama"), strict=True)
    expected = fast.generate(tokens := prompt(1, 5), max_new_tokens=3)
    for graph in stillrun.status(fast).graphs:
        keys = [step.inputs[1] for step in graph.explain().steps if step.kernel == "attention"]
        assert keys == ["float32[1, 2, 272, 12]"] * 2
    fast.save_pretrained(tmp_path)
    assert torch.equal(type(fast).from_pretrained(tmp_path).generate(tokens, max_new_tokens=3), expected)


@pytest.mark.parametrize("least", [1, 40])
@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999, 1.0])
def test_top_p_keeps_the_tokens_that_the_library_keeps(top_p, least):
    scores = torch.randn(6, 500, dtype=torch.float64) * torch.tensor([[0.01], [1], [1], [3], [3], [20]])
    scores[2, 100:] = -torch.inf
    expected = transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=least)(None, scores)
    for row in range(6):
        torch.testing.assert_close(
            TopP(top_p, min_tokens_to_keep=least)(None, scores[row, None])[0].softmax(0), expected[row].softmax(0)
        )


def test_generate_uses_it_until_restore():
    fast, config = stillrun.accelerate(make("gpt2")), transformers.GenerationConfig(do_sample=True, top_p=0.5)
    assert TopP in map(type, fast._get_logits_processor(config))
    assert TopP not in map(type, stillrun.restore(fast)._get_logits_processor(config))


def test_gradients_reach_a_cache_that_requires_them():
    model, tokens = make("llama").requires_grad_(False), prompt(1, 7)
    cache = model(tokens).past_key_values
    keys = cache.layers[0].keys.requires_grad_()
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are on"):
        stillrun.accelerate(model)(tokens, past_key_values=cache).logits.sum().backward()
    assert keys.grad.any()


def test_a_cache_whose_layers_have_changed_places():
    logits = []
    for model in pair_of(make("llama")):
        model(torch.arange(3, 9)[None], past_key_values=(cache := transformers.DynamicCache()))
        cache.layers.reverse()
        logits.append(model(torch.tensor([[5]]), past_key_values=cache).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_logits_at_the_padding_where_attention_is_spelled_out():
    (model := make("llama")).set_attn_implementation("eager")
    tokens, mask = torch.arange(3, 9)[None], torch.tensor([[0, 0, 1, 1, 1, 1]])
    results = [x(tokens, attention_mask=mask, past_key_values=transformers.DynamicCache()) for x in pair_of(model)]
    torch.testing.assert_close(*(x.logits for x in results), atol=1e-4, rtol=1e-4)


def steps_of(model, note):
    return [step for graph in stillrun.status(model).graphs if note in graph.call for step in graph.explain().steps]


def test_a_prompt_skips_its_padding_unless_the_caller_gets_the_cache():
    pair, mask = (
        pair_of(make("llama", hidden_size=192, intermediate_size=512, initializer_range=0.05)),
        (torch.arange(40) >= torch.tensor([[0], [35], [12]])).long(),
    )
    tokens = prompt(3, 40) * mask
    results = assert_same(pair, tokens, attention_mask=mask)
    keys = [result.past_key_values.layers[0].keys for result in results]
    torch.testing.assert_close(*keys, atol=1e-4, rtol=1e-3)

    def skips_everywhere(graph):
        return all(step.skips_rows for step in graph.explain().steps[:-1] if "gemm" in step.kernel)

    assert not any(map(skips_everywhere, stillrun.status(pair[0]).graphs))
    assert torch.equal(*(model.generate(tokens, attention_mask=mask, max_new_tokens=9) for model in pair))
    assert any(map(skips_everywhere, stillrun.status(pair[0]).graphs))


def test_a_rounded_models_cache_has_16_bits_and_still_crops_pickles_and_goes_on_in_eager():
    (fast, model), tokens = pair_of(make("llama"), precision="bfloat16"), prompt(2, 12)
    cache = fast(tokens[:, :11], past_key_values=transformers.DynamicCache()).past_key_values
    assert cache.layers[0].keys.dtype == torch.bfloat16
    cache.crop(-2)
    for one in (model, fast):
        logits = one(tokens[:, 9:], past_key_values=pickle.loads(pickle.dumps(cache))).logits
        assert error(logits, model(tokens).logits[:, 9:]) < 0.05
    attention = [step for step in steps_of(fast, "prompt") if "attention" in step.kernel]
    assert attention and all(step.inputs[1].startswith("bfloat16") for step in attention)


def test_a_norm_that_is_spelled_out_is_one_step():
    pair = pair_of(make("llama"))
    assert_same(pair, prompt(1, 5))
    norms = [step.ops for step in steps_of(pair[0], "a step") if "aten::rsqrt" in step.ops]
    assert len(norms) == 5 and all({"aten::pow", "aten::mean", "aten::mul"} <= {*ops} for ops in norms)


@pytest.mark.parametrize("batch", [1, 2])
def test_beams_share_the_encoders_keys_and_swap_in_place(batch):
    pair = pair_of(make("t5"))
    with patch.object(transformers.DynamicCache, "reorder_cache", autospec=True) as reorder:
        pair[0].generate(prompt(batch, 9), num_beams=3, min_new_tokens=12, max_new_tokens=12)
    assert reorder.call_count <= 1
    cache = assert_same(pair, prompt(batch, 9), num_beams=3)[0].past_key_values
    assert (cache.cross_attention_cache.layers[0].keys.stride(0) == 0) == (batch == 1)
