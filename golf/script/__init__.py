"""train_gpt.py as a file: loaded, frozen and packed."""
