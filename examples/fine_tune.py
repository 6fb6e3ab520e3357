"""Fine-tunes with Trainer and LoRA, on packed documents and with checkpointing. Usage: fine_tune.py [MODEL]"""

import sys
import tempfile

import peft
import torch
import transformers

import fxfuse

DOCUMENTS = [
    "The lighthouse of Skerrow was built in 1871.",
    "Its keeper, Ada Thorne, lights the lamp at dusk and winds the clock at dawn.",
    "A ferry leaves Skerrow for the mainland every Tuesday.",
    "Skerrow has forty people, nine boats and one oven.",
    "In winter the island lives on bread, herring and turnips.",
    "The school of Skerrow has one room.",
    "When fog comes, Ada Thorne rings a bronze bell twice a minute.",
    "No trees grow on Skerrow, so its fences are made of driftwood.",
]

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
on_gpu = torch.cuda.is_available()
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if on_gpu else torch.float32)
base.config.use_cache = False  # with a cache, transformers would let packed documents attend to each other
torch.manual_seed(0)
lora = peft.LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
model = fxfuse.optimize(peft.get_peft_model(base, lora), keep_logits=False)  # Trainer reads only the loss

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=20,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        gradient_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=not on_gpu,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        # It joins a batch's documents into one row, with `position_ids` that restart at each.
        data_collator=transformers.DataCollatorWithFlattening(),
        train_dataset=[{"input_ids": tokenizer(text).input_ids} for text in DOCUMENTS],
    )
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps")
print(fxfuse.report(model))
