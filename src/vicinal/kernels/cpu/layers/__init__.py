"""Forward kernels for the layers that networks put between convolutions. Frozen graphs use them; they are not ops."""
