"""The operations of message passing."""
