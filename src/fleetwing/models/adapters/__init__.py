"""LoRA adapters: reading PEFT's folders, and serving them beside the base model."""
