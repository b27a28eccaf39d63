"""A whole search against a real llama.cpp server on loopback. docs/llm-search.md has the set-up."""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import tnlearn

pytestmark = pytest.mark.optin

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "a-local-test-key"


def convert(folder, target):
    """Write a Llama checkpoint as GGUF; conda-forge's llama.cpp comes without its converter."""
    import gguf
    from safetensors.torch import load_file

    config, tokenizer, chat = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([kinds[token in special] for token in range(len(vocabulary))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not the two halves of a head
            weight = weight.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        values = weight.half() if weight.dim() > 1 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    from huggingface_hub import snapshot_download

    assert shutil.which("llama-server"), "llama-server is not on PATH"
    folder = tmp_path_factory.mktemp("llama")
    convert(Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])), folder / "m.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --api-key {KEY} -c 4096 -np 4 -t 1 --seed 0".split()
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(["llama-server", "-m", folder / "m.gguf", *options], stdout=log, stderr=log)
    try:
        while "listening on" not in (said := (folder / "log").read_text()) or "model loaded" not in said:
            assert server.poll() is None, said[-2000:]
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.terminate()
        server.wait()


X = np.random.default_rng(0).uniform(-2, 2, (300, 3))
Y = (3 * X**2 + 2 * X).sum(1)


def test_a_real_model_gives_a_neuron_that_trains(url, tmp_path):
    config = {"model": "local/smollm2", "base_url": url, "api_key": KEY, "max_tokens": 40}
    found = tnlearn.LLMSymRegressor(config, 2, 4, verbose=2, save=True, exp_dir=tmp_path, random_state=0).fit(
        X, Y
    )
    print((tmp_path / "run-1.jsonl").read_text())
    assert sum(step["usable"] for step in found.history_) >= 4
    assert found.best_score_ == pytest.approx(-np.mean((found.predict(X) - Y) ** 2), abs=1e-12)
    assert tnlearn.MLPRegressor(neurons=found.get_neuron_formula(), max_iter=30).fit(X, Y).score(X, Y) > 0.8


def test_it_refuses_a_wrong_key(url):
    with pytest.raises(tnlearn.search.LLMError, match="refused the key"):
        tnlearn.LLMSymRegressor({"model": "local/smollm2", "base_url": url, "api_key": "mistyped"}).fit(X, Y)
