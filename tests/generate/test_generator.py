"""A generator gives eager's tokens, whoever else is in the batch."""

import copy
import gc
import os
import pickle
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers

import stillrun
from generators import TOKENS, make, prompt
from processes import run_script
from stillrun import _C

STORED = Path(__file__).parent / "stored"

LONG_ROPE = {
    "max_position_embeddings": 2048,
    "original_max_position_embeddings": 40,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0, 3, 4, 5, 6, 7]},
}
FAMILIES = {
    "llama": lambda: make("llama"),
    "spelled out": lambda: spelled_out(make("llama")),
    "qwen3": lambda: make("qwen3"),
    "mistral": lambda: make("mistral"),
    "gpt2": lambda: make("gpt2", n_positions=1100),
    "gemma2": lambda: make("gemma2", head_dim=16, sliding_window=7),
    "mixtral": lambda: make("mixtral", num_local_experts=4),
    "bloom": lambda: of_config("bloom", **TOKENS, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.3),
    "lfm2": lambda: make("lfm2", layer_types=["conv", "full_attention"]),
    "mamba": lambda: of_config("mamba", **TOKENS, hidden_size=32, num_hidden_layers=2, initializer_range=0.5),
    "longrope": lambda: make("phi3", **LONG_ROPE),
}


def of_config(name, **settings):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings)).eval()


def spelled_out(model):
    model.set_attn_implementation("eager")
    return model


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = make("llama")
    return stillrun.Generator(model), model


def in_eager(model, tokens, count, **options):
    given = torch.tensor([tokens])
    return model.generate(given, attention_mask=given * 0 + 1, max_new_tokens=count, **options)[
        0, len(tokens) :
    ].tolist()


def texts(*lengths):
    return [prompt(1, length)[0].tolist() for length in lengths]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_alone_in_a_batch_and_from_a_file(family, tmp_path):
    model, prompts = FAMILIES[family](), texts(1, 2, 9, 33, 70, 251, 17, 300, 1030)
    expected = [in_eager(model, tokens, 12) for tokens in prompts]
    assert len({token for tokens in expected for token in tokens}) > 5
    if family in ("mixtral", "lfm2", "mamba") and transformers.__version__.startswith("4."):
        with pytest.raises(ValueError, match=r"cannot make a generator of .*(DynamicCache|depends on its tokens)"):
            stillrun.Generator(model)
        return
    generator = stillrun.Generator(model)
    assert [list(generator.generate(tokens, max_new_tokens=12)) for tokens in prompts] == expected
    generator.save(tmp_path / "model")
    loaded = stillrun.Generator.load(tmp_path / "model")
    streams = [loaded.generate(tokens, max_new_tokens=12) for tokens in prompts]
    assert list(map(list, streams)) == expected
    assert loaded.stats().steps < generator.stats().steps and "batches 1" in loaded._decoder.spec()
    turn = prompts[2] + expected[2] + [5, 6]
    stream = loaded.generate(turn, max_new_tokens=6)
    assert list(stream) == in_eager(model, turn, 6) and stream.cached_tokens == len(turn) - 3


def test_a_model_that_counts_positions_by_its_cache_runs_each_sequence_apart():
    sizes = {"d_model": 32, "decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.3}
    model, prompts = of_config("bart", **TOKENS, **sizes, forced_eos_token_id=None), texts(3, 20)
    generator = stillrun.Generator(model)
    streams = [generator.generate(tokens, max_new_tokens=8) for tokens in prompts]
    assert list(map(list, streams)) == [in_eager(model, tokens, 8) for tokens in prompts]


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, None), (torch.float32, "int8"), (torch.bfloat16, "int4")]
)
def test_a_step_reads_the_cache_where_it_lies_and_the_weights_are_saved_once(dtype, precision, tmp_path):
    generator = stillrun.Generator(
        make("llama", hidden_size=256, intermediate_size=1024).to(dtype), precision=precision
    )
    arguments = tuple(_C.KvCache.of(generator._decoder.spec(), 3, 99).arguments([2, 0, 1], [7, 90, 0], [1, 2, 3]))
    programs = list(map(stillrun.Model, generator._decoder.programs()))
    reports = []
    for program in programs:
        with suppress(ValueError):
            program(arguments)
            reports.append(program.explain(arguments))
    report = reports[0]
    assert not report.fallback_ops and report.arena_bytes < 100_000
    assert ["aten::index" in step.ops for step in report.steps if step.kernel == "attention"] == [True, True]
    generator.save(tmp_path / "model")
    assert len(programs) > 1 and (tmp_path / "model").stat().st_size < programs[0].stats().weight_bytes + 200_000


def test_so_does_one_that_scales_by_that_length_only_when_it_is_long():
    sizes = {"head_dim": 12, "intermediate_size_mlp": 72, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    model, prompts = make("llama4_text", **sizes, floor_scale=64, attn_scale=2.0), texts(3, 200, 20)
    generator = stillrun.Generator(model)
    streams = [generator.generate(tokens, max_new_tokens=20) for tokens in prompts]
    assert list(map(list, streams)) == [in_eager(model, tokens, 20) for tokens in prompts]


def test_threads_join_and_leave(llama):
    (generator, model), prompts = llama, texts(*range(3, 123, 5))

    def run(tokens):
        return list(generator.generate(tokens, max_new_tokens=1 + len(tokens) % 23))

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(run, prompts)) == [in_eager(model, tokens, 1 + len(tokens) % 23) for tokens in prompts]


def test_requests_wait_for_room_and_one_that_cannot_fit_is_refused(llama, tmp_path):
    llama[0].save(tmp_path / "model")
    generator, prompts = stillrun.Generator.load(tmp_path / "model", cache_bytes=150_000), texts(20, 30, 25, 40, 5)
    assert 150 < generator.context < 400
    streams = [generator.generate(tokens, max_new_tokens=100) for tokens in prompts]
    assert list(map(list, streams)) == [in_eager(llama[1], tokens, 100) for tokens in prompts]
    assert generator.stats().cache_bytes <= 150_000
    with pytest.raises(ValueError, match="asks for 400 more, but cache_bytes has room for"):
        generator.generate([1], max_new_tokens=400)
    assert len(list(generator.generate([1, 2]))) == generator.context - 2


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 3.0, "top_k": 20, "top_p": 0.7, "min_p": 0.5, "repetition_penalty": 4.0},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_generate(llama, settings):
    (generator, model), tokens, count = llama, prompt(1, 40), 3000
    settings = {"top_k": 0} | settings
    options = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True} | settings
    expected = model.generate(tokens, max_new_tokens=1, **options).scores[0][0].softmax(0)
    streams = [generator.generate(tokens, max_new_tokens=1, seed=seed, **settings) for seed in range(count)]
    counts = Counter(map(next, streams))
    shares = torch.tensor([counts[token] / count for token in range(len(expected))])
    assert ((shares - expected).abs() <= 4.5 * (expected / count).sqrt() + (expected > 0) * 2 / count).all()


def test_a_seed_gives_the_same_tokens_alone_and_in_company(llama):
    def start(seed):
        return llama[0].generate([4, 5, 6], max_new_tokens=30, temperature=1.5, seed=seed)

    alone = list(start(7))
    others = list(map(list, [start(seed) for seed in (8, 7, None, None, -1)]))
    assert others[1] == alone and len(set(map(tuple, others))) == 5


def test_the_defaults_are_the_models_own(llama):
    model, (tokens,) = copy.deepcopy(llama[1]), texts(6)
    model.generation_config.repetition_penalty = 1.7
    model.generation_config.eos_token_id = [in_eager(model, tokens, 9)[-1]]
    stream = (generator := stillrun.Generator(model)).generate(tokens)
    assert stream.finish_reason is None
    assert list(stream) == in_eager(model, tokens, 50) and stream.finish_reason == "stop"
    stream = generator.generate(tokens, max_new_tokens=12, repetition_penalty=1, stop_tokens=[])
    assert list(stream) == in_eager(llama[1], tokens, 12) and stream.finish_reason == "length"
    model.generation_config.no_repeat_ngram_size = 2
    with pytest.warns(UserWarning, match="does without the model's no_repeat_ngram_size"):
        stillrun.Generator(model)


def test_cancelling_or_dropping_a_stream_frees_its_place(llama, tmp_path):
    llama[0].save(tmp_path / "model")
    generator = stillrun.Generator.load(tmp_path / "model", max_batch=1)
    first, second, third = (generator.generate([token], max_new_tokens=2000) for token in (1, 2, 3))
    del second
    next(first)
    first.cancel()
    next(third)
    assert list(first) == [] and first.finish_reason == "cancelled" and generator.stats().new_tokens < 2000
    generator.close()
    assert len(list(third)) < 1999
    with pytest.raises(RuntimeError, match="has been closed"):
        generator.generate([1])


def test_it_outlives_its_module_and_a_stream_outlives_it():
    model = make("llama")
    expected, generator = in_eager(model, [1, 2], 30), stillrun.Generator(stillrun.accelerate(model))
    for parameter in model.parameters():
        parameter.data.zero_()
    stream = generator.generate([1, 2], max_new_tokens=30)
    del model, generator
    gc.collect()
    assert list(stream) == expected


def test_a_request_on_which_the_model_fails_harms_no_other():
    model = make("llama", tie_word_embeddings=False, vocab_size=2100)
    model.model.embed_tokens.weight.data[2099] = torch.nan
    model.lm_head.weight.data[2099] = 0
    generator = stillrun.Generator(model)
    streams = [generator.generate(tokens, max_new_tokens=20) for tokens in ([1, 2], [1, 2099, 3], [1, 2, 3, 4])]
    with pytest.raises(RuntimeError, match=r"gave a logit of -?nan"):
        next(streams[1])
    assert [list(streams[0]), list(streams[2])] == [in_eager(model, [1, 2], 20), in_eager(model, [1, 2, 3, 4], 20)]
    assert streams[1].finish_reason == "failed"


@pytest.mark.parametrize(
    ("tokens", "settings", "message"),
    [
        ([], {}, "has no tokens"),
        ([99], {}, "has the token 99, but the vocabulary is from 0 to 98"),
        ([-1], {}, "has the token -1"),
        ([1 << 70], {}, "out of range"),
        ("Hello", {}, "must be a list of token ids, but is a str"),
        ([1.5], {}, "must be an integer, but is a float"),
        (torch.ones(2, 3, dtype=torch.long), {}, "must be an integer, but is a list"),
        ([1] * 2048, {}, "2048 tokens and asks for 1 more, but the model's context is 2048"),
        ([1], {"max_new_tokens": 0}, "at least 1"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"temperature": "hot"}, "temperature must be a number"),
        ([1], {"top_p": 1.1}, "top_p must be"),
        ([1], {"top_k": -1}, "top_k must"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(llama, tokens, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llama[0].generate(tokens, **settings)


def test_other_models_and_files_are_refused_with_what_to_do(llama, tmp_path):
    for model in (make("t5"), llama[1].model, torch.nn.Linear(2, 2)):
        with pytest.raises(TypeError, match="takes a decoder of transformers"):
            stillrun.Generator(model)
    llama[0].save(tmp_path / "generator")
    stillrun.compile(torch.nn.Linear(2, 2).eval()).save(tmp_path / "model")
    with pytest.raises(RuntimeError, match="it holds a generator"):
        stillrun.load(tmp_path / "generator")
    with pytest.raises(ValueError, match="holds no generator"):
        stillrun.Generator.load(tmp_path / "model")
    with pytest.raises(ValueError, match="the shortest request needs"):
        stillrun.Generator.load(tmp_path / "generator", cache_bytes=100)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(llama[0])


def test_a_forked_child_is_told_to_load_its_own(llama):
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            llama[0].generate([1])
        except RuntimeError as error:
            llama[0].close()
            os._exit("after a fork" not in str(error))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_stored_generator_runs_with_no_model_code_and_the_process_ends_while_it_works():
    script = """
        import json, sys, threading
        generator = stillrun.Generator.load(sys.argv[1] + "/v1.stillrun")
        for tokens, expected in json.load(open(sys.argv[1] + "/answers.json")):
            assert list(generator.generate(tokens, max_new_tokens=len(expected))) == expected
        assert "transformers" not in sys.modules
        streams = [generator.generate([1], stop_tokens=[]) for _ in range(99)]
        threading.Thread(target=lambda own=streams: list(map(list, own)), daemon=True).start()
        del generator
    """
    run_script(script, STORED)


def test_only_its_own_thread_keeps_workers_of_openmp():
    script = """
        import os, sys, time
        torch.set_num_threads(3)
        torch.ones(1 << 20).sum()
        before = len(os.listdir("/proc/self/task"))
        generator = stillrun.Generator.load(sys.argv[1] + "/v1.stillrun")
        deadline = time.monotonic() + 20
        while len(os.listdir("/proc/self/task")) > before:  # Two workers go. It and its file take a thread each.
            assert time.monotonic() < deadline
    """
    run_script(script, STORED)
