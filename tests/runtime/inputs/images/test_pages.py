"""A document's pages in a prompt."""

import pytest

from aotpack.runtime import RequestError
from aotpack.runtime.inputs.images.decode import decode
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from support.pictures import noise, saved, user

PAGES = [noise(60 + 30 * page, 50, page) for page in range(4)]
TIFF, PDF = (saved(PAGES[0], x, save_all=True, append_images=PAGES[1:]) for x in ("TIFF", "PDF"))


def prompt_of(path, *contents, request=None, **options):
    maker = InputProcessor(Package.open(path), EngineOptions(**options))
    prompt = maker.from_messages(user("Read", *contents, "to me."), None, request)
    return prompt.token_ids, [(piece.start, piece.digest) for piece in prompt.images]


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm"])
def test_a_document_is_one_image_for_each_page(name, package):
    assert prompt_of(package(name), TIFF, PAGES[0]) == prompt_of(package(name), *PAGES, PAGES[0])
    drawn = [decode(PDF, page) for page in range(4)]
    assert prompt_of(package(name), PDF) == prompt_of(package(name), *drawn)


@pytest.mark.parametrize(
    ("pages", "chosen"),
    [("2", [1]), (3, [2]), ("1, 3-", [0, 2, 3]), ([4, 1], [0, 3]), ("2-3,3-99", [1, 2, 3])],
)
def test_pages_are_chosen_by_the_part_or_the_request(pages, chosen, package):
    path, part = package("qwen3_vl"), {"type": "image", "image": TIFF, "pages": pages}
    expected = prompt_of(path, *(PAGES[page] for page in chosen))
    assert prompt_of(path, TIFF, request={"pages": pages}) == expected
    assert prompt_of(path, part, request={"pages": "4"}) == expected


def test_a_picture_is_no_document_and_ignores_the_choice(package):
    path, picture = package("qwen3_vl"), saved(PAGES[0])
    assert prompt_of(path, picture, request={"pages": "2"}) == prompt_of(path, picture)


@pytest.mark.parametrize("pages", ["", "0", "3-1", "a", "1;2", True, [], 1.5, "1," * 2000 + "1"])
def test_a_choice_that_makes_no_sense_is_refused(pages, package):
    with pytest.raises(RequestError, match="pages must be like"):
        prompt_of(package("qwen3_vl"), TIFF, request={"pages": pages})


def test_a_choice_past_the_end_says_how_many_there_are(package):
    with pytest.raises(RequestError, match="its last page is 4"):
        prompt_of(package("qwen3_vl"), PDF, request={"pages": "5-"})


def test_pages_count_towards_the_limit_on_images(package):
    with pytest.raises(RequestError, match=r"4 pages, and the limit is 3 images.*`pages`"):
        prompt_of(package("qwen3_vl"), PDF, limit_mm_per_prompt={"image": 3})
    with pytest.raises(RequestError, match="8 images, and the limit is 5"):
        prompt_of(package("qwen3_vl"), TIFF, TIFF, limit_mm_per_prompt={"image": 5})
