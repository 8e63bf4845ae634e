"""From a module and a call to a graph: by `torch.export` for `compile`, and by a recording for `accelerate`."""
