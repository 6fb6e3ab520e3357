import transformers

from tests.cli.running import as_json, fxfuse


def config(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}
    transformers.LlamaConfig(num_hidden_layers=1, vocab_size=100, dtype="bfloat16", **sizes).save_pretrained(folder)
    return folder / "config.json"


def test_the_plan_comes_from_a_config_alone(tmp_path):
    plan = as_json("inspect", config(tmp_path), "--ranks", 4)["plan"]
    whole, attention, mlp, keys = 2 * 100 * 64 + 3 * 64, 2 * 64 * 64, 3 * 64 * 96, 2 * 16 * 64
    assert plan["weight_bytes"] == 2 * (whole + attention + mlp + keys)
    assert plan["weight_bytes_per_rank"] == 2 * (whole + (attention + mlp) // 4 + keys // 2)
    assert (plan["cache_bytes_per_token"], plan["cache_bytes_per_token_per_rank"]) == (64, 32)
    exchanged = plan["all_reduces"], plan["all_reduce_bytes_per_token"], plan["sent_bytes_per_token_per_rank"]
    assert exchanged == (2, 256, 384)
    assert plan["splits"]["model.layers.0.mlp.down_proj.weight"]["shape_per_rank"] == [64, 24]
    assert plan["remarks"] == []


def test_the_text_has_each_block_the_memory_and_the_bytes(tmp_path):
    text = " ".join(fxfuse("inspect", config(tmp_path), "--ranks", 2).stdout.split())
    assert "attention model.layers.0.self_attn 1 4 of 8 heads, 1 of 2 for keys and values 128 bytes" in text
    assert "Memory per rank: 54.7 kB of the 83.3 kB of weights." in text
    assert "Exchanged per token: 256 bytes in 2 all-reduces" in text


def test_heads_that_do_not_divide_are_bad_input(tmp_path):
    said = " ".join(fxfuse("inspect", config(tmp_path), "--ranks", 3, code=2).stderr.split())
    assert "model.layers.0.self_attn has 8 attention heads" in said
    assert "can be 1, 2, 4, 8" in said
    assert "--ranks 0 is not valid" in fxfuse("inspect", config(tmp_path), "--ranks", 0, code=2).stderr
