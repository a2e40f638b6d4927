"""A folder of drawn receipts, as a person might have collected them."""

from PIL import Image, ImageDraw, ImageFont

from support.documents import heic, paged
from support.pictures import saved

SHOPS = ("Bakery", "Pharmacy", "Garage", "Bookshop", "Florist")
BROKEN = "receipt-07.png"
SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 20},
        "total": {"type": "integer", "minimum": 0, "maximum": 9999},
    },
    "required": ["shop", "total"],
    "additionalProperties": False,
}


def drawn(*lines):
    image = Image.new("RGB", (320, 320), "white")
    font = ImageFont.load_default(32)
    ImageDraw.Draw(image).multiline_text((24, 24), "\n".join(lines), "black", font, spacing=16)
    return image


def write_receipts(folder):
    """Returns what each of the 20 files says, by its name. Litter lies beside them."""
    folder.mkdir()
    truth = {}
    for number in range(20):
        shop, total = SHOPS[number % len(SHOPS)], 12 + 7 * number
        top, bottom = (shop, "Item: $5", f"Item: ${total - 5}"), (f"TOTAL: ${total}",)
        if number == 3:
            kind, data = "pdf", paged("PDF", drawn(*top), drawn(*bottom))
        elif number % 4 == 1:
            kind, data = "HEIC", heic(drawn(*top, *bottom))
        else:
            kind, data = "png", saved(drawn(*top, *bottom))
        name = f"receipt-{number:02}.{kind}"
        (folder / name).write_bytes(data[: len(data) // 2] if name == BROKEN else data)
        truth[name] = {"shop": shop, "total": total}
    (folder / ".DS_Store").write_bytes(b"\0\0\0\x01Bud1")
    return truth
