"""The operations that layers call: launchers for each route, under one autograd and `torch.library` wrapper."""
