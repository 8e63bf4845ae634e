"""Packs and rounds weights, and keeps the graphs of a live module on its current ones."""
