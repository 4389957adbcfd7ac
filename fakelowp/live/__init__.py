"""Live PyTorch: each floating-point ATen call becomes nodes, which are emulated or recorded."""
