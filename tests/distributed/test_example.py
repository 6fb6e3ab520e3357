import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

ROOT = Path(__file__).parents[2]


@pytest.mark.sweep
def test_the_torchrun_example_generates_the_untouched_tokens(tmp_path):
    """On the first layer of its model, since each one adds to the compilation on both ranks."""
    name = "distilbert/distilgpt2"
    model, tokenizer = (
        transformers.GPT2LMHeadModel.from_pretrained(name, n_layer=1),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    inputs = tokenizer("The quickest way to the station is", return_tensors="pt")
    (tokens,) = model.generate(**inputs, max_new_tokens=8, do_sample=False)

    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [*launcher, ROOT / "examples" / "tensor_parallel.py", tmp_path],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=900,
    )

    assert done.returncode == 0, done.stderr[-3000:]
    assert tokenizer.decode(tokens) in done.stdout
    assert "Each of 2 ranks holds 42,931,584 of 46,473,216 parameters." in done.stdout
    assert {"norm", "projection", "attention", "cache", "mlp"} == set(re.findall(r"^fused +(\w+)", done.stdout, re.M))
    assert "Unfused" not in done.stderr
