"""transformers' Trainer on two ranks, against the same Trainer in one process."""

import copy

import pytest
import torch
import transformers

import fxfuse
from testbed.models import build
from tests.distributed.checks import ON_TORCH, own_part
from tests.distributed.ranks import warnings_of
from tests.distributed.test_adapters import adapted
from tests.distributed.test_checkpoints import tensors_in

sweep = pytest.mark.sweep
TOKENS = torch.randint(2, 99, (20, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row.masked_fill(row > 70, -100)} for row in TOKENS]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def masked_at_random(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.3, -100)}


def trainer_for(model, folder, data=ROWS, collator=None, **settings):
    settings = {"max_steps": 4, "learning_rate": 1e-2, "logging_steps": 1, "disable_tqdm": True} | settings
    args = transformers.TrainingArguments(folder, dataloader_pin_memory=False, **settings)
    return transformers.Trainer(model, args, collator, data, ROWS[:11], compute_metrics=lambda p: {"rows": len(p[1])})


def train(mesh, folder, *, lora=False, options=None, resume=None, **settings):
    """With no mesh, in one process. Returns the weights and the log."""
    model = build("llama", layers=1)
    model = fxfuse.shard(model, mesh) if mesh else model
    model = adapted(model) if lora else model
    model = fxfuse.optimize(model, **options) if mesh and options else model
    trainer = trainer_for(model, folder, **settings)
    assert [each for each in warnings_of(trainer.train, resume) if "shard" in each] == []
    trainer.save_model()
    if mesh and options:
        assert {"attention", "mlp"} <= {each.rule for each in fxfuse.report(model).remarks if each.kind == "fused"}
    keys = ("loss", "grad_norm", "eval_loss", "eval_rows")
    return model, [{key: entry[key] for key in keys if key in entry} for entry in trainer.state.log_history]


def trained_alike(mesh, folder, settings, weights, log):
    model, own_log = train(mesh, folder, **settings)
    expected = {name: own_part(model, name, torch.from_numpy(each), mesh) for name, each in weights.items()}
    assert_close(model.state_dict(), expected)
    torch.testing.assert_close(own_log, log, rtol=1e-4, atol=0)
    return {name: each.tolist() for name, each in model.state_dict().items() if each.shape == weights[name].shape}


def assert_close(actual, expected):
    """Each of Adam's steps moves a weight by about 1e-2."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def check(on_two_ranks, folder, **settings):
    whole, log = train(None, folder / "one", **settings)
    assert max(entry.get("grad_norm", 0) for entry in log) > 1  # so the default clipping acts
    weights = {name: tensor.numpy() for name, tensor in whole.state_dict().items()}
    first, second = on_two_ranks(2, trained_alike, folder / "two", settings, weights, log)
    assert first == second
    assert_close(tensors_in(folder / "two"), tensors_in(folder / "one"))
    return whole, weights, log


def test_the_defaults_give_the_weights_and_the_checkpoint_of_one_process(on_two_ranks, tmp_path):
    whole, _, _ = check(on_two_ranks, tmp_path)
    for folder in (tmp_path / "two", tmp_path / "two" / "checkpoint-4"):
        assert_close(type(whole).from_pretrained(folder).state_dict(), whole.state_dict())


@pytest.mark.oldest
def test_a_distributed_trainer_evaluates_saves_and_resumes_as_one_process_does(on_two_ranks, tmp_path):
    """With `use_cpu`, as on GPUs, accelerate sees two processes."""
    settings = {"use_cpu": True, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    settings |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    _, weights, log = check(on_two_ranks, tmp_path, **settings)
    ours, theirs = (torch.load(tmp_path / each / "checkpoint-2" / "optimizer.pt") for each in ("two", "one"))
    assert_close(ours["state"], theirs["state"])
    settings["resume"] = str(tmp_path / "two" / "checkpoint-2")
    on_two_ranks(2, trained_alike, tmp_path / "resumed", settings, weights, log)


@sweep
@pytest.mark.parametrize(
    "settings",
    [
        {"options": ON_TORCH},
        {
            "lora": True,
            "eval_strategy": "steps",
            "save_steps": 1,
            "load_best_model_at_end": True,
            "save_total_limit": 1,
        },
        {"data": Stream(), "average_tokens_across_devices": False},
        {"collator": masked_at_random, "dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"},
    ],
    ids=["optimized", "lora and the best model", "iterable", "workers"],
)
def test_other_settings_match_too(on_two_ranks, tmp_path, settings):
    check(on_two_ranks, tmp_path, use_cpu=True, **settings)


def refused(mesh, folder):
    model = fxfuse.shard(build("llama", layers=1), mesh)
    for name, value in (("save_on_each_node", True), ("train_sampling_strategy", "batch_rebalance")):
        with pytest.raises(ValueError, match=f"Trainer cannot run .* with {name}"):
            trainer_for(model, folder, use_cpu=True, **{name: value}).train()
    with pytest.warns(UserWarning, match="Adafactor sees only"), pytest.raises(ValueError, match="save_only_model"):
        trainer_for(copy.deepcopy(model), folder, use_cpu=True, optim="adafactor", max_steps=1).train()


@sweep
def test_settings_that_would_go_wrong_are_refused_by_name(on_two_ranks, tmp_path):
    on_two_ranks(2, refused, tmp_path)
