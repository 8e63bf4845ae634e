"""Times a search by five beams through one window of Whisper, at int8, beside CTranslate2."""

from importlib import import_module
from time import perf_counter
from typing import Any

import torch
import transformers

import stillrun
from benchmarks import artifacts
from benchmarks.generation.decoders import medians

WHISPER, BEAMS, TOKENS = "openai/whisper-tiny", 5, 32
PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


def report_whisper(rounds: int) -> None:
    """The sound is a rising tone, and both must go on for all the tokens. Their encoders are held against eager's."""
    ctranslate2, processor = import_module("ctranslate2"), transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    sound = torch.linspace(0, 300, 30 * 16_000).square().sin()
    features = processor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    exact = model.get_encoder()(features).last_hidden_state
    stillrun.accelerate(model, precision="int8", strict=True)
    folder = artifacts.ctranslate2_folder(WHISPER)
    peer = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=torch.get_num_threads())
    given = ctranslate2.StorageView.from_array(features.numpy())
    for name, encoded in (("stillrun", model.get_encoder()(features)[0]), ("CTranslate2", peer.encode(given))):
        values = torch.as_tensor(import_module("numpy").asarray(encoded))
        if not torch.cosine_similarity(values.flatten(), exact.flatten(), 0) > 0.98:
            raise SystemExit(f"{name} does not give eager's answer")

    def ours() -> int:
        options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "language": "en", "task": "transcribe"}
        return len(model.generate(features, num_beams=BEAMS, force_unique_generate_call=True, **options)[0]) - len(
            PROMPT
        )

    def theirs() -> int:
        options = {"max_length": 2 * TOKENS, "suppress_tokens": [-1, processor.tokenizer.eos_token_id]}
        return len(peer.generate(given, [list(PROMPT)], beam_size=BEAMS, **options)[0].sequences_ids[0])

    def timed(search: Any) -> float:
        start = perf_counter()
        if (count := search()) != TOKENS:
            raise RuntimeError(f"it gave {count} tokens")
        return perf_counter() - start

    ours(), theirs()
    own, other = medians({"stillrun": ours, "CTranslate2": theirs}, rounds, timed).values()
    print(
        f"\n{WHISPER}, {TOKENS} tokens, {BEAMS} beams: {own:.3f} s to CTranslate2's {other:.3f}, or {other / own:.2f}x"
    )
