"""The companion of train_gpt.py. Its interface is the `golf` command; its modules are private."""

__all__: list[str] = []
