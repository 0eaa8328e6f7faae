"""PNG, JPEG and TIFF files, with the metadata that defines what their pixel values mean."""
