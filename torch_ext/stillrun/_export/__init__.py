"""From the graphs of `torch.export` and `torch.compile` to TorchScript, node by node, so that one runtime serves all."""
