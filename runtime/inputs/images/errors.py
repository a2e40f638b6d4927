"""An error in an image, raised where the request's field is not known."""


class ImageError(Exception):
    """Its message follows the image's name, as in "photo.heic: HEIC is not supported"."""
