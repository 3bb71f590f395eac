"""Writing an entry's folder, and checking anyone's."""
