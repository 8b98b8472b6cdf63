"""The released Hugging Face layout."""
