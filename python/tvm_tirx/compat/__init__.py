"""Every patch of TVM, and every private name of PyTorch's. `docs/architecture.md` lists them."""
