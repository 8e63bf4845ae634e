"""Text around a model: packing it into one file, chatting with it, and serving it over HTTP."""
