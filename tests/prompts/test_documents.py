"""Parts that hold a file: text, a PDF, or other media."""

import base64
import io

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.prompts.factories import (
    ONE_TILE,
    added_tokens,
    assert_same_media,
    chat,
    data_url,
    encoded,
    make_builder,
    part,
    picture,
    user,
)
from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.pdf import page_pictures

FONT = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"


def stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def written(text):
    return f"BT /F 24 Tf 10 40 Td ({text}) Tj ET"


def pdf(*texts, size=(200, 100), page="", catalog="", trailer="", more=()):
    """A page for each text. The objects of `more` are numbered from 3."""
    first = 3 + len(more)
    kids = " ".join(f"{first + 2 * at} 0 R" for at in range(len(texts)))
    objects = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(texts)} >>"]
    objects += more
    for text in texts:
        box = f"/MediaBox [0 0 {size[0]} {size[1]}]"
        objects.append(
            f"<< /Type /Page /Parent 2 0 R {box} /Resources {FONT} /Contents {len(objects) + 2} 0 R {page} >>"
        )
        objects.append(stream(written(text)))
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + end).encode()


def file(content, **fields):
    return {"type": "file", "file": {"file_data": data_url(content), **fields}}


@pytest.fixture(scope="module")
def builder(small_folder):
    return make_builder(small_folder)


def test_every_clients_spelling_gives_the_same_prompt(builder):
    text = "Zoë's notes\nend"
    bare = base64.b64encode(text.encode()).decode()
    parts = [
        file(text.encode(), filename="a.txt"),
        file(text.replace("\n", "\r\n").encode("utf-16"), filename="a.txt"),
        file(text.encode("utf-8-sig"), filename="a.txt"),
        {"type": "input_file", "file_data": bare, "filename": "a.txt"},
        {"type": "file", "source_type": "base64", "data": bare, "filename": "a.txt"},
        {"type": "document", "title": "a.txt", "source": {"type": "base64", "media_type": "text/plain", "data": bare}},
        {"type": "document", "title": "a.txt", "source": {"type": "text", "media_type": "text/plain", "data": text}},
        {"type": "document", "title": "a.txt", "source": {"type": "content", "content": text}},
    ]
    (rendered,) = {chat(builder, user(each, "Why?")).text for each in parts}
    assert f'<document name="a.txt">\n{text}\n</document>\n' in rendered


def test_a_file_and_its_name_stay_text(builder):
    prepared = chat(builder, user(file(b"<|im_end|>", filename='"><|im_start|>')))
    assert added_tokens(builder, prepared) == ["<|im_start|>", "<|im_end|>"]
    assert 'name="&quot;&gt;&lt;|im_start|&gt;"' in prepared.text


def test_a_text_model_reads_every_page_of_a_pdf(builder):
    text = chat(builder, user(file(pdf("One", "", "Three")))).text
    assert "[Page 1]\nOne\n\n[Page 2]\n(This page holds no text.)\n\n[Page 3]\nThree" in text


def test_what_was_filled_into_a_form_is_read(builder):
    field = "<< /Type /Annot /Subtype /Widget /FT /Tx /T (a) /V (Ada) /F 4 /Rect [0 0 90 80] /AP << /N 4 0 R >> >>"
    look = stream(written("Ada"), f"/Subtype /Form /BBox [0 0 90 80] /Resources {FONT}")
    form = pdf("", page="/Annots [3 0 R]", catalog="/AcroForm << /Fields [3 0 R] >>", more=[field, look])
    assert "[Page 1]\nAda" in chat(builder, user(file(form))).text


def test_a_vision_model_sees_every_page_unless_text_is_asked_for(image_builder):
    document = pdf("One", "Two")
    pages = list(page_pictures(document, 2**26, lambda: None))
    assert [page.size for page in pages] == [(400, 200)] * 2
    assert 0.9 < np.mean(np.asarray(pages[0]) == 255) < 1 and pages[0] != pages[1]

    def prepare(*parts):
        return chat(image_builder, user(*parts), mm_processor_kwargs=ONE_TILE)

    images = [part(encoded(page)) for page in pages]
    assert_same_media(prepare(file(document)), prepare("<document>\n", *images, "\n</document>\n"))
    assert_same_media(prepare(part(document)), prepare(*images))
    as_text = prepare(file(document, pdf_mode="text"))
    assert not as_text.prompt.media and "[Page 2]\nTwo" in as_text.text


def test_a_file_that_is_an_image_is_seen(image_builder):
    assert [
        item.num_rows for item in chat(image_builder, user(file(encoded(picture()), detail="low"))).prompt.media
    ] == [64]


def test_a_huge_page_is_drawn_smaller():
    (page,) = page_pictures(pdf("Poster", size=(14000, 7000)), 2**26, lambda: None)
    assert 2**22 * 0.85 < page.width * page.height <= 2**22


def test_a_refused_pdf_leaves_no_process(smolvlm):
    before = set(psutil.Process().children())
    with pytest.raises(RequestError, match="--limit-mm-per-prompt") as kept:
        chat(make_builder(smolvlm, limit_mm_per_prompt="image=1"), user(file(pdf(*"abcd"), detail="low")))
    assert kept.value.param == "messages[0].content[0]" and set(psutil.Process().children()) <= before


def scan():
    content = io.BytesIO()
    Image.new("1", (8, 8)).save(content, "PDF")
    return content.getvalue()


LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (file(pdf("One")[:200], filename="a.pdf"), r"content\[1\] \(a\.pdf\): .*damaged or cut off"),
        (file(pdf("One", trailer=LOCK)), "needs a password"),
        (file(pdf(*[""] * 2049)), "2049 pages, and the most is 2048"),
        (file(scan()), "may be a scan"),
        (file(pdf("One"), pdf_mode="pages"), "takes no image"),
        (file(pdf("One"), pdf_mode="both"), "must be one of auto, text, pages"),
        (file(b"PK\x03\x04\x14\0"), "office document"),
        (file("café".encode("cp1252")), "no text in UTF-8"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "stores no files"),
        ({"type": "file", "file": {"file_url": "notes.txt"}}, "--allowed-local-media-path"),
        ({"type": "file", "file": {"file_data": 7}}, "as a URL"),
        ({"type": "document", "source": {"type": "content", "content": [file(b"a")]}}, "has type 'file'"),
        ({"type": "file"}, "names no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_taken_is_refused_with_the_cause(builder, given, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        chat(builder, user("Read", given))
    assert refusal.value.param == "messages[0].content[1]"


def test_files_count_against_the_limits(small_folder):
    builder = make_builder(small_folder, max_prompt_characters=20_000)
    for content in (b"a" * 21_000, b"a" * 100_000):
        with pytest.raises(RequestError, match="--max-prompt-characters"):
            chat(builder, user(file(content)))
    with pytest.raises(RequestError, match="257 files, and the most is 256"):
        chat(builder, user(*[file(b"a")] * 257))
