"""What TRL, PEFT, Axolotl, LLaMA-Factory, Unsloth and vLLM call our settings. These names are for errors only."""

import re
from collections.abc import Collection

from sft.settings.trainer_fields import BATCH_SIZE, OPEN_TRAINER_FIELDS, RESERVED_TRAINER_FIELDS

_NAMES_BY_ADVICE = {
    "use --model": "base_model model_name model_name_or_path model_id model_path",
    "download that revision, and give its folder as --model": "model_revision revision_of_model",
    "use --dataset": (
        "datasets dataset_name dataset_path data_path data_files dataset_dir train_file train_data train_dataset"
    ),
    "use --dataset OWNER/NAME:SUBSET": "dataset_config",
    "use --dataset NAME::SPLIT": "dataset_train_split",
    "use --eval_dataset": "test_datasets dataset_test_split validation_file",
    "use --eval_dataset, or --eval_rows; by default 10% is held out": "val_set_size val_size",
    "use --chat_template FILE, or leave it out for the model's own": "template chat_template_jinja",
    "use --template_args": "chat_template_kwargs enable_thinking",
    "use --system": "system_prompt default_system default_system_message",
    "use --max_length": "max_seq_length max_seq_len sequence_len cutoff_len",
    "only answers carry loss; for loss on all of a text, use --text_key": "train_on_inputs train_on_prompt",
    "use --learning_rate": "lr",
    "use --epochs": "num_epochs",
    BATCH_SIZE: "micro_batch_size train_batch_size gradient_accumulation",
    "use --lora RANK, or leave it out to train all weights": (
        "lora_r lora_rank r rank use_peft use_lora finetuning_type full_finetuning"
    ),
    "use --qlora RANK, which holds the base model in 4 bits; there is no 8-bit mode": (
        "load_in_4bit load_in_8bit quantization_bit quantization_method bnb_4bit_quant_type use_bnb_nested_quant"
    ),
    "use --lora_target_modules, or leave it out for all linear layers": "target_modules lora_target lora_target_linear",
    "use --lora_modules_to_save": "modules_to_save additional_target",
    "use --use_dora": "peft_use_dora",
    "use --use_rslora": "peft_use_rslora",
    "use --adapter PATH": "lora_model_dir adapter_name_or_path",
    "use --add_tokens": "tokens",
    "use --objective sft, rejection or grpo; for DPO, KTO, PPO or a reward model, use TRL": "stage rl",
    "use --rollouts": "num_generations",
    "use --reward": "reward_funcs",
    "use --eval_steps; each evaluation also saves a checkpoint": "evals_per_epoch saves_per_epoch evaluation_strategy",
    "use --patience": "early_stopping_patience early_stopping_steps",
    "use --seed": "random_state",
    "use --gpus": "num_processes num_gpus nproc_per_node",
    "use --swap; by default sft offloads what it must": "offload cpu_offload",
    "use `sft sweep`": "vary",
    "use `sft --version`": "version",
    "use --tensor_parallel": "tensor_parallel_size vllm_tensor_parallel_size",
    "use --engine; by default vLLM is colocated": "use_vllm vllm_mode fast_inference infer_backend",
    "use --vllm, which takes the flags of `vllm serve`": "gpu_memory_utilization max_model_len enforce_eager",
    "use --max_new_tokens": "max_tokens max_completion_length eval_max_new_tokens",
    "use --fast_step, which is on by default and trains padding-free": (
        "padding_free pad_to_sequence_len group_by_length"
    ),
    """use --trainer '{"report_to": "wandb"}' and W&B's variables, such as WANDB_PROJECT""": (
        "wandb use_wandb wandb_project wandb_entity wandb_name wandb_watch wandb_log_model"
    ),
    "sft picks the attention kernel": "flash_attention flash_attn attn_implementation",
    "sft picks the batch of an evaluation": "per_device_eval_batch_size eval_batch_size",
    "every run trains and evaluates": "do_train do_eval",
    RESERVED_TRAINER_FIELDS["bf16"]: "dtype torch_dtype",
    RESERVED_TRAINER_FIELDS["hub_token"]: "token hf_token hf_hub_token",
    RESERVED_TRAINER_FIELDS["resume_from_checkpoint"]: "resume auto_resume_from_checkpoints overwrite_output_dir",
}
POINTERS = RESERVED_TRAINER_FIELDS | {
    name: advice for advice, names in _NAMES_BY_ADVICE.items() for name in names.split()
}

RENAMED_TRAINER_FIELDS = {
    "sample_packing": "packing",
    "neat_packing": "packing",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "warmup_ratio": "warmup_steps",  # Below 1, it is a ratio.
    "enable_liger_kernel": "use_liger_kernel",
    "use_gradient_checkpointing": "gradient_checkpointing",
}

COMMAND_POINTERS = {
    **dict.fromkeys(["sft", "finetune"], "use `sft train`"),
    **dict.fromkeys(["dpo", "kto", "ppo", "reward"], "use TRL for that"),
    **dict.fromkeys(["inference", "webchat"], "use `sft chat RUN` or `sft generate`"),
    **dict.fromkeys(["merge", "merge-lora"], "a run's best/ is already merged, and `sft export` writes other formats"),
    **dict.fromkeys(["api", "vllm-serve"], "use `sft serve`"),
    "grpo": "use `sft train --objective grpo`",
    "preprocess": "use `sft inspect`",
    "evaluate": "use `sft eval`",
    "help": "use `sft COMMAND --help`",
    "version": "use `sft --version`",
    "env": "use `sft doctor`",
}

OTHER_MEANINGS = {
    "Axolotl": {
        "adapter": "Here it is an existing adapter's path. For a new one, use --lora RANK or --qlora RANK.",
        "chat_template": "Here it is a Jinja file. Leave it out for the model's own.",
    },
    "LLaMA-Factory": dict.fromkeys(["dataset", "eval_dataset"], "Here it is a path or a Hub id."),
}
"""By tool, its keys that are our flags too, and take other values."""

# The tools share some keys, so the first that matches wins.
_TELLTALE_KEYS = {
    "Axolotl": {"base_model", "sequence_len", "micro_batch_size", "datasets", "val_set_size", "sample_packing"},
    "LLaMA-Factory": {"model_name_or_path", "stage", "finetuning_type", "cutoff_len", "template", "lora_target"},
    "TRL": {"model_name_or_path", "dataset_name", "datasets", "use_peft", "per_device_train_batch_size"},
}


def pointer(name: str, flags: Collection[str]) -> str | None:
    """What to do instead of `name`, in a command that has these `flags`. Advice that names no flag is on training."""
    if name not in POINTERS:
        return None
    if POINTERS[name].startswith("use `sft"):
        return POINTERS[name]
    if named := re.search(r"--(\w+)", POINTERS[name]):
        return POINTERS[name] if named[1] in flags else None
    return f"remove it: {POINTERS[name]}" if "trainer" in flags else None


def trainer_field(name: str) -> str | None:
    """The field that `--trainer` takes for `name`, unless there is better advice."""
    field = RENAMED_TRAINER_FIELDS.get(name, name)
    return field if field in OPEN_TRAINER_FIELDS and name not in POINTERS else None


def tool_of(keys: Collection[str]) -> str | None:
    """The tool that a config file was written for. A single key of another tool is only a slip."""
    return next((tool for tool, telltale in _TELLTALE_KEYS.items() if len(telltale.intersection(keys)) > 1), None)
