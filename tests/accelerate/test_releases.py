"""What must hold on every release of transformers. It needs no other library, so `make releases` can run it on each."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

import stillrun
from accelerated import pair_of
from generators import CONFIGS, make, prompt
from processes import run_script
from stillrun._compat.transformers_releases import objection

needs_a_known_release = pytest.mark.skipif(bool(objection()), reason=objection())


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@needs_a_known_release
@pytest.mark.parametrize("family", CONFIGS)
def test_generate_runs_on_a_few_graphs(family):
    pair, mask = pair_of(make(family)), (torch.arange(20) >= torch.tensor([[0], [5], [2]])).long()
    calls = [(prompt(1, 7), {}), (prompt(3, 20) * mask, {"attention_mask": mask}), (prompt(1, 9), {"num_beams": 2})]
    for tokens, options in calls:
        assert torch.equal(*(model.generate(tokens, max_new_tokens=12, **options) for model in pair))
    if (family, transformers.__version__[0]) == ("t5", "4"):
        pytest.xfail("each step of this T5 needs a plan of its own")
    steps = [graph.model.stats() for graph in stillrun.status(pair[0]).graphs if "a step" in graph.call]
    assert sum(one.calls for one in steps) >= 33 > 2 * sum(one.plan_misses for one in steps)


@needs_a_known_release
def test_an_encoder_has_one_graph_for_all_masks():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
    pair = pair_of(transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)).eval())
    for batch, length, padding in ((2, 9, 0), (3, 12, 4)):
        tokens, mask = prompt(batch, length), (torch.arange(length) < length - padding).long().repeat(batch, 1)
        torch.testing.assert_close(*(model(tokens, mask).last_hidden_state for model in pair))
    assert len(stillrun.status(pair[0]).graphs) == 1


@needs_a_known_release
def test_a_generator_gives_eagers_tokens():
    model, prompts = make("mistral"), [prompt(1, 4), prompt(1, 40)]
    generator = stillrun.Generator(model)
    streams = [generator.generate(tokens, max_new_tokens=9) for tokens in prompts]
    assert list(map(list, streams)) == [model.generate(x, max_new_tokens=9)[0, -9:].tolist() for x in prompts]


def test_an_older_release_runs_in_eager_and_says_why(monkeypatch, request):
    model, tokens = make("llama"), prompt(1, 5)
    if not objection():
        monkeypatch.setattr("transformers.__version__", "4.56.2")
        objection.cache_clear()
        request.addfinalizer(objection.cache_clear)
    with pytest.warns(UserWarning, match=r"transformers 4\.\d+\.\d+ is too old"):
        written = stillrun.accelerate(copy.deepcopy(model)).generate(tokens, max_new_tokens=3)
    assert torch.equal(written, model.generate(tokens, max_new_tokens=3))


@needs_a_known_release
def test_transformers_may_lie_outside_site_packages(tmp_path):
    (tmp_path / "transformers").symlink_to(Path(transformers.__file__).parent)
    run_script(
        """
        import transformers
        from generators import make, prompt
        assert "site-packages" not in transformers.__file__
        model, tokens = make("llama"), prompt(1, 5)
        expected = model.generate(tokens, max_new_tokens=3)
        assert stillrun.accelerate(model, strict=True).generate(tokens, max_new_tokens=3).equal(expected)
    """,
        path=tmp_path,
    )


def test_a_stub_may_stand_in_for_transformers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, types\nsys.modules['transformers'] = types.ModuleType('transformers')\n"
    )
    run_script(
        "assert stillrun.accelerate(torch.nn.ReLU().eval(), strict=True)(-torch.ones(1)).item() == 0", path=tmp_path
    )
