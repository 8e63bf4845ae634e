"""Models with other kinds of cache, and with images or sound, generate on graphs."""

import copy

import pytest
import torch
import transformers

import stillrun
from accelerated import pair_of, recordings
from generators import DECODER, TOKENS, make, prompt

IMAGE = 98
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 24, "mamba_d_state": 4, "mamba_chunk_size": 16}
MIXED = {"layer_types": ["linear_attention", "full_attention"]}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4, "head_dim": 24, "state_size": 4, "n_groups": 1, "chunk_size": 16},
    "qwen3_5_text": MIXED | {"head_dim": 16, "linear_key_head_dim": 4, "linear_value_head_dim": 4},
    "granitemoehybrid": MIXED | MAMBA | {"num_local_experts": 3, "shared_intermediate_size": 16},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 96},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 8, "patch_size": 4, "initializer_range": 0.2}
TRANSLATOR = TOKENS | {"d_model": 16, "init_std": 0.2, "encoder_layers": 1, "decoder_layers": 2}
TRANSLATOR |= {f"{half}_attention_heads": 2 for half in ("encoder", "decoder")}


def assert_same(pair, **inputs):
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.generate(**options | copy.deepcopy(inputs)) for model in pair)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-3, rtol=1e-3)


def plans(model):
    return sum(graph.model.stats().plan_misses for graph in stillrun.status(model).graphs)


@pytest.mark.parametrize("name", HYBRIDS)
def test_recurrent_and_convolutional_state(name):
    pair = pair_of(make(name, **HYBRIDS[name], tie_word_embeddings=False))
    mask = (torch.arange(21) >= torch.tensor([[0], [9]])).long()
    assert_same(pair, input_ids=prompt(1, 6), num_beams=2)
    assert_same(pair, input_ids=prompt(2, 21) * mask, attention_mask=mask)
    before = plans(pair[0])
    with recordings() as made:
        assert_same(pair, input_ids=prompt(2, 21) * mask, attention_mask=mask, max_new_tokens=30)
    assert not made and plans(pair[0]) == before


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("llava", {"model_type": "llama"}, {}),
        ("gemma3", {"head_dim": 8, "sliding_window": 9}, {"mm_tokens_per_image": 4}),
    ],
)
def test_images_among_the_tokens(name, text, options):
    config = transformers.AutoConfig.for_model(
        name, text_config=DECODER | text, vision_config=dict(VISION), image_token_index=IMAGE, **options
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.model.multi_modal_projector.parameters():
        torch.nn.init.normal_(weight)
    pair = pair_of(model)
    for before in (3, 254, 600):  # The second image would lie across two chunks.
        tokens = torch.cat([prompt(1, before, IMAGE), torch.full((1, 4), IMAGE), prompt(1, 5, IMAGE)], 1)
        marks = {"token_type_ids": (tokens == IMAGE).long()} if name == "gemma3" else {}
        assert_same(pair, input_ids=tokens, pixel_values=torch.randn(1, 3, 8, 8), **marks, suppress_tokens=[IMAGE])


def test_a_table_of_positions_that_grows():
    config = transformers.M2M100Config(**TRANSLATOR | {"pad_token_id": 1}, max_position_embeddings=10)
    pair = pair_of(transformers.M2M100ForConditionalGeneration(config).eval())
    for count in (4, 20):
        assert_same(pair, input_ids=prompt(1, 5) + 1, min_new_tokens=count, max_new_tokens=count)


def test_the_times_of_whispers_words():
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(**TRANSLATOR | tokens, num_mel_bins=4, max_source_positions=20)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **tokens, no_timestamps_token_id=98, alignment_heads=[[1, 0]], max_new_tokens=6
    )
    inputs = {"input_features": torch.randn(1, 4, 40), "attention_mask": torch.ones(1, 40, dtype=torch.long)}
    ours, theirs = (one.generate(**inputs, return_token_timestamps=True) for one in pair_of(model))
    torch.testing.assert_close(*((result["sequences"], result["token_timestamps"]) for result in (ours, theirs)))


def test_the_towers_of_clip():
    config = transformers.CLIPConfig(text_config=TOWER | {"vocab_size": 99}, vision_config=VISION, projection_dim=8)
    fast, model = pair_of(transformers.CLIPModel(config).eval())
    for method, given in [("get_text_features", prompt(2, 6)), ("get_image_features", torch.randn(2, 3, 8, 8))]:
        torch.testing.assert_close(*(getattr(one, method)(given).pooler_output for one in (fast, model)))
    assert {"CLIPTextModel", "CLIPVisionModel"} <= {graph.module for graph in stillrun.status(fast).graphs}
