"""The GPT and its folder, in plain PyTorch."""
