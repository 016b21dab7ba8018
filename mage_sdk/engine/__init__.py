"""The local engine runs a model in this process, for play and for training.

Each line below uses only the lines under it. Importing this package loads no torch.

- `engine` offers `Engine`, the one thread that owns a model.
- `loading` offers `load_backend`, which finds a model's files and picks its backend.
- `backends/` evaluates a loaded model, and generates replies with it.
- `chat` turns messages into token ids and back, and `sampling` draws tokens.
- `scheduling/` decides which tokens each forward pass computes.
- `lora/` reads, writes and applies adapters.
- `kernels/` has the loops in C, and `hardware` picks what suits this machine.
- `settings` offers `LocalSettings`, and `tuning` offers `tune_process`.
"""
