"""The curves that a layer has learned: reading, drawing and refitting them."""
