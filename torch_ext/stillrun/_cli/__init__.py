"""The `stillrun` command. Only `tables` and `plots` need the optional packages."""
