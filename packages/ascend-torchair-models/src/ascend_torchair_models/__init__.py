"""DeepSeek and Qwen decode steps as whole TorchAir graphs. Importing this loads nothing else."""
