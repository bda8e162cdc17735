"""Language models: Llama, Mistral, Qwen2, Qwen3 and Gemma 3."""
