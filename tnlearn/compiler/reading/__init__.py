"""From text to IR, and back."""
