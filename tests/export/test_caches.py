"""The caches of transformers, in each of their formats."""

import pickle

import pytest
import torch
import transformers as hf
from torch.utils import _pytree as pytree

import stillrun
from processes import run_script

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("length", [3, 10])
def test_a_sliding_window_knows_how_many_tokens_it_has_seen(length):
    config = hf.MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=6, initializer_range=0.5)
    model, prompt = hf.MistralForCausalLM(config).eval().requires_grad_(False), torch.randint(1, 64, (2, length))
    registered = dict(pytree.SUPPORTED_NODES)
    fast = pickle.loads(pickle.dumps(stillrun.compile(model, {"input_ids": prompt})))
    assert registered == pytree.SUPPORTED_NODES
    got, want = (each(input_ids=prompt).cache for each in (fast, model))
    assert got.get_seq_length() == want.get_seq_length() == length
    torch.testing.assert_close(*(model(prompt[:, :1], cache=x).logits for x in (got, want)), atol=1e-4, rtol=1e-3)


MODEL = f"""
        import sys, transformers as hf
        from transformers.integrations.executorch import register_dynamic_cache_export_support as register
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        model, ids = hf.LlamaForCausalLM(hf.LlamaConfig(**{SIZES})).eval(), torch.randint(1, 64, (2, 5))
"""


def test_files_in_either_format_open_in_one_new_process(tmp_path):
    for name, export in {
        "exporter": "hf.exporters.DynamoExporter().export(model, inputs, hf.exporters.DynamoConfig()).program",
        "executorch": "register() or torch.export.export(model, (), inputs)",
    }.items():
        source = f"""
        import transformers.exporters
        inputs = dict(input_ids=ids)
        program = {export}
        torch.export.save(program, sys.argv[1] + ".pt2")
        stillrun.compile(program).save(sys.argv[1] + ".pt")
        """
        run_script(MODEL + source, tmp_path / name)
    source = """
        for path in sys.argv[1:]:
            got, want = stillrun.load(path)(input_ids=ids), model(ids)
            torch.testing.assert_close(*(model(ids[:, :1], cache=x.cache).logits for x in (got, want)))
    """
    run_script(MODEL + source, *sorted(tmp_path.iterdir()))
