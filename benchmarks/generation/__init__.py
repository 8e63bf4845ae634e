"""Text generation through the library's own `generate`, beside llama.cpp and CTranslate2."""
