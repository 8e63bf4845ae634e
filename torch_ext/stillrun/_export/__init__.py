"""From the graphs of `torch.export` and `torch.compile` to TorchScript, node by node, so one runtime serves all."""
