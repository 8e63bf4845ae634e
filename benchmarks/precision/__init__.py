"""Speed, error and size at each precision, beside the peers' quantised models."""
