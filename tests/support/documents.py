"""HEIC files, and files of several pages."""

import io

import pillow_heif

from support.pictures import saved


def heic(image, **options):
    """`image` is Pillow's, or the mode, size and bytes of one that is too deep for Pillow."""
    is_raw = isinstance(image, tuple)
    file = pillow_heif.from_bytes(*image) if is_raw else pillow_heif.from_pillow(image)
    buffer = io.BytesIO()
    file.save(buffer, **{"quality": 90, "enc_params": {"preset": "ultrafast"}} | options)
    return buffer.getvalue()


def paged(kind, *pages, **options):
    """A PDF or a TIFF. A PDF's pages are drawn at the size of these pictures."""
    first, *others = (page.copy() for page in pages)  # saving leaves its settings on a picture
    options = {"resolution": 144} | options
    return saved(first, kind, save_all=True, append_images=others, **options)


def written_pdf(page="", catalog="", trailer="", objects=(), box=(100, 50)):
    """One page, with these entries added. `objects` are numbered from 4."""
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {box[0]} {box[1]}] {page} >>",
        *objects,
    ]
    text, table = "%PDF-1.7\n", f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Root 1 0 R /Size {len(bodies) + 1} {trailer} >>\n"
    return f"{text}{table}{end}startxref\n{len(text)}\n%%EOF\n".encode()


def pdf_stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"
