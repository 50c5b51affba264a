# What `make demo` runs. Paths are relative to the working folder.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: runs/tickets.json
output_dir: runs/demo
system: Name the team.
engine: transformers
learning_rate: 2e-4
batch_size: 8
max_steps: 18
eval_steps: 6
max_new_tokens: 8
