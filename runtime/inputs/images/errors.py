"""What the modules here raise, before anyone knows which field of a request to blame."""


class ImageError(Exception):
    """Its message follows the image's name, as in "photo.heic: HEIC is not supported"."""
