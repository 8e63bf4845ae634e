"""Turns FX graphs, from torch.export or from Dynamo, into programs."""
