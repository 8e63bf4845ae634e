"""Times a model under stillrun and its peers, after checking the answers of each."""
